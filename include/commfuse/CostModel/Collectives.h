//===- Collectives.h - The times of collectives -----------------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_COLLECTIVES_H
#define COMMFUSE_COSTMODEL_COLLECTIVES_H

#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

#include <variant>

namespace mlir::commfuse {

struct Collective {
  CollectiveKind kind;
  int64_t members;
  /// That the members are spread over.
  int64_t nodes;
  /// The larger of a member's input and result, as nccl-tests counts.
  double bytes;

  double getChunkBytes() const { return bytes / members; }
};

/// NCCL's three protocols, and its all-reduce inside an NVSwitch.
enum class NcclProtocol { Ll, Ll128, Simple, Switch };

/// Any algorithm but the library is one kernel that works on the peers' memory.
using Method = std::variant<NcclProtocol, Algorithm>;

constexpr Method kLibraryMethods[] = {NcclProtocol::Ll, NcclProtocol::Ll128,
                                      NcclProtocol::Simple,
                                      NcclProtocol::Switch};
constexpr Method kPeerMethods[] = {Algorithm::OneShot, Algorithm::TwoShot,
                                   Algorithm::Multimem, Algorithm::Push};

StringRef getMethodName(Method method);

/// Infinite if the target cannot do `collective` that way.
double collectiveUs(const TargetProfile &profile, const Collective &collective,
                    Method method);

/// The library is taken to pick its fastest algorithm.
Method chooseLibraryMethod(const TargetProfile &profile,
                           const Collective &collective);
double libraryUs(const TargetProfile &profile, const Collective &collective);

/// Empty if a kernel of one member can work on the memory of all others.
std::string explainNoPeers(const TargetProfile &profile, int64_t members,
                           int64_t nodes);

/// A collective as one algorithm carries it out.
struct Exchange {
  double us;
  /// Of the multiprocessors, which other work lacks meanwhile.
  double share;

  /// What it adds to `independentUs` of work that can run beside it.
  double getDelayUs(double independentUs) const {
    return std::isinf(us) ? us : us - std::min(us * (1 - share), independentUs);
  }
};

/// The share of the multiprocessors that a generated kernel takes.
double getKernelShare(const TargetProfile &profile, Algorithm algorithm,
                      int64_t bytes);

/// Such as "1.5 MiB".
std::string formatBytes(double bytes);

/// The rate at which each of `members` sends while all of them do.
double getLinkGbPerS(const TargetProfile &profile, int64_t members);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_COLLECTIVES_H
