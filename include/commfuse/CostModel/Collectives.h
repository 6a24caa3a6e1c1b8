//===- Collectives.h - The times of collectives -----------------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_COLLECTIVES_H
#define COMMFUSE_COSTMODEL_COLLECTIVES_H

#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

struct Collective {
  /// AllGather, ReduceScatter, AllReduce or AllToAll.
  LaunchKind kind;
  int64_t members;
  /// That the members are spread over.
  int64_t nodes;
  /// The larger of a member's input and result, as nccl-tests counts.
  double bytes;

  double getChunkBytes() const { return bytes / members; }
};

enum class Method {
  // NCCL's three protocols, and its all-reduce inside an NVSwitch.
  Ll,
  Ll128,
  Simple,
  Switch,
  // One kernel that works on the peers' memory.
  OneShot,
  TwoShot,
  Multimem
};

constexpr Method kLibraryMethods[] = {Method::Ll, Method::Ll128, Method::Simple,
                                      Method::Switch};
constexpr Method kPeerMethods[] = {Method::OneShot, Method::TwoShot,
                                   Method::Multimem};

StringRef getMethodName(Method method);

/// Infinite if the target cannot do `collective` that way.
double collectiveUs(const TargetProfile &profile, const Collective &collective,
                    Method method);

/// The library is taken to pick its fastest algorithm.
Method chooseLibraryMethod(const TargetProfile &profile,
                           const Collective &collective);
double libraryUs(const TargetProfile &profile, const Collective &collective);

/// Such as "1.5 MiB".
std::string formatBytes(double bytes);

/// The rate at which each of `members` sends while all of them do.
double getLinkGbPerS(const TargetProfile &profile, int64_t members);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_COLLECTIVES_H
