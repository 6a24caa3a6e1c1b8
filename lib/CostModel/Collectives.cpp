//===- Collectives.cpp - The times of collectives -------------------------===//
//
// docs/cost-model.md gives the formulas, and how well they match measurements.
//
//===----------------------------------------------------------------------===//

#include "commfuse/CostModel/Collectives.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::commfuse;

static constexpr double kImpossible = std::numeric_limits<double>::infinity();

namespace {
/// A way to move data, which trades latency for a share of the bandwidth.
struct Protocol {
  double startUs, stepUs, networkHopUs, share;
};
} // namespace

StringRef mlir::commfuse::getMethodName(Method method) {
  constexpr StringRef kProtocols[] = {"LL", "LL128", "Simple", "NVLS"};
  if (auto *protocol = std::get_if<NcclProtocol>(&method))
    return kProtocols[llvm::to_underlying(*protocol)];
  switch (std::get<Algorithm>(method)) {
  case Algorithm::Library:
    return "library";
  case Algorithm::Push:
    return "push";
  case Algorithm::OneShot:
    return "one-shot";
  case Algorithm::TwoShot:
    return "two-shot";
  case Algorithm::Multimem:
    return "multimem";
  }
  llvm_unreachable("unknown algorithm");
}

std::string mlir::commfuse::formatBytes(double bytes) {
  constexpr const char *kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < std::size(kUnits); ++unit)
    bytes /= 1024;
  return llvm::to_string(llvm::format("%.4g %s", bytes, kUnits[unit]));
}

double mlir::commfuse::getLinkGbPerS(const TargetProfile &profile,
                                     int64_t members) {
  return profile.linkGbPerS /
         std::pow(std::max<int64_t>(members - 1, 1), profile.linkContention);
}

static double countPerNode(const Collective &collective) {
  return llvm::divideCeil(collective.members, collective.nodes);
}

/// An all-reduce is a reduce-scatter and then an all-gather.
static double countPhases(const Collective &collective) {
  return collective.kind == CollectiveKind::AllReduce ? 2 : 1;
}

/// Up and down a binary tree of nodes.
static double countTreeHops(const Collective &collective) {
  return 2 * llvm::Log2_64_Ceil(collective.nodes);
}

static double ringUs(const TargetProfile &profile, const Collective &collective,
                     const Protocol &protocol) {
  double perNode = countPerNode(collective);
  double steps = countPhases(collective) * (collective.members - 1);
  double gbPerS = getLinkGbPerS(profile, perNode);
  double latency = steps * protocol.stepUs;
  if (collective.nodes > 1) {
    // There is a ring through each member's own network card.
    double network = perNode * profile.networkGbPerS;
    gbPerS = perNode > 1 ? std::min(gbPerS, network) : network;
    if (collective.kind == CollectiveKind::AllReduce)
      latency = 2 * (perNode - 1) * protocol.stepUs +
                countTreeHops(collective) * protocol.networkHopUs;
    else
      latency += steps * profile.networkStepUs +
                 (collective.nodes - 1) * protocol.networkHopUs;
  }
  return latency + transferUs(steps * collective.getChunkBytes(),
                              gbPerS * protocol.share);
}

/// Every member sends to every other directly.
static double allToAllUs(const TargetProfile &profile,
                         const Collective &collective,
                         const Protocol &protocol) {
  double perNode = countPerNode(collective);
  double remote = collective.members - perNode;
  double chunk = collective.getChunkBytes();
  double latency = profile.allToAllStartUs +
                   protocol.stepUs * (1 + profile.allToAllPeerSteps *
                                              (collective.members - 2));
  if (remote > 0)
    latency += 2 * protocol.networkHopUs + remote * profile.networkStepUs;
  double sending = std::max(
      transferUs((perNode - 1) * chunk, getLinkGbPerS(profile, perNode)),
      transferUs(remote * chunk, profile.networkGbPerS));
  return latency + sending / (protocol.share * profile.allToAllShare);
}

/// The whole tensor crosses each link of a chain once. A permute's has one
/// link.
static double chainUs(const TargetProfile &profile,
                      const Collective &collective, const Protocol &protocol) {
  bool isPermute = collective.kind == CollectiveKind::Permute;
  double latency = (isPermute ? 1 : collective.members - 1) * protocol.stepUs;
  double gbPerS = getLinkGbPerS(profile, countPerNode(collective));
  if (collective.nodes > 1) {
    latency += (isPermute ? 1 : collective.nodes - 1) * protocol.networkHopUs;
    gbPerS = std::min(gbPerS, profile.networkGbPerS *
                                  (isPermute ? 1 : countPerNode(collective)));
  }
  // The library's sends are those of its all-to-all.
  return latency + transferUs(collective.bytes,
                              gbPerS * protocol.share *
                                  (isPermute ? profile.allToAllShare : 1));
}

static auto getExchangeFormula(CollectiveKind kind) {
  switch (kind) {
  case CollectiveKind::AllGather:
  case CollectiveKind::ReduceScatter:
  case CollectiveKind::AllReduce:
    return ringUs;
  case CollectiveKind::AllToAll:
    return allToAllUs;
  case CollectiveKind::Permute:
  case CollectiveKind::Broadcast:
    return chainUs;
  }
  llvm_unreachable("unknown collective");
}

static double protocolUs(const TargetProfile &profile,
                         const Collective &collective,
                         const Protocol &protocol) {
  return profile.collectiveLaunchUs + protocol.startUs +
         getExchangeFormula(collective.kind)(profile, collective, protocol) +
         transferUs(collective.getChunkBytes(), profile.ownChunkGbPerS);
}

/// Each member sends the switch its whole buffer, and then its reduced part.
static double switchTransferUs(const TargetProfile &profile,
                               const Collective &collective) {
  double perNode = countPerNode(collective);
  if (collective.kind != CollectiveKind::AllReduce || !profile.multicast ||
      perNode < 2)
    return kImpossible;
  return transferUs(collective.bytes * (1 + 1 / perNode),
                    profile.linkGbPerS * profile.switchShare);
}

static double switchUs(const TargetProfile &profile,
                       const Collective &collective) {
  // The reduced parts cross the network while later ones are being reduced.
  double crossing = 2 * (1 - 1.0 / collective.nodes) * collective.bytes /
                    countPerNode(collective);
  return profile.collectiveLaunchUs + profile.switchStartUs +
         countTreeHops(collective) * profile.networkBulkLatencyUs +
         std::max(switchTransferUs(profile, collective),
                  transferUs(crossing, profile.networkGbPerS));
}

std::string mlir::commfuse::explainNoPeers(const TargetProfile &profile,
                                           int64_t members, int64_t nodes) {
  if (nodes > 1)
    return llvm::formatv("a group spans nodes, as {0} has {1} ranks on each",
                         profile.name, profile.ranksPerNode);
  if (!profile.peerAccess)
    return llvm::formatv("the ranks of {0} cannot reach each other's memory",
                         profile.name);
  if (profile.isGpu() && members > abi::kMaxChannelMembers)
    return llvm::formatv("generated kernels take groups of up to {0} ranks",
                         abi::kMaxChannelMembers);
  return "";
}

double mlir::commfuse::getKernelShare(const TargetProfile &profile,
                                      Algorithm algorithm, int64_t bytes) {
  if (!profile.isGpu())
    return profile.overlapShare;
  return std::min(1.0,
                  static_cast<double>(countCollectiveBlocks(algorithm, bytes)) /
                      profile.multiprocessors);
}

/// How many times an all-reduce's message leaves a GPU, or passes between a CPU
/// and memory, where its own part costs as much as a peer's.
static double countPasses(const TargetProfile &profile, double members,
                          Algorithm algorithm) {
  if (algorithm == Algorithm::TwoShot)
    return profile.isGpu() ? 2 - 2 / members : 2.5 - 1 / members;
  if (!profile.isGpu())
    return (members + 3) / 2;
  // Push sends a stamp beside each word.
  return (members - 1) * (algorithm == Algorithm::Push ? 2 : 1);
}

static double peerUs(const TargetProfile &profile, const Collective &collective,
                     Algorithm algorithm) {
  bool reducesAll = collective.kind == CollectiveKind::AllReduce;
  if (!profile.peerAccess || collective.nodes > 1 ||
      (algorithm != Algorithm::OneShot && !reducesAll) ||
      (algorithm == Algorithm::Push &&
       (!profile.isGpu() || collective.bytes > kMostPushBytes)))
    return kImpossible;
  // A barrier precedes the kernel's work and another follows it, unless the
  // data is its own signal.
  double us = profile.launchUs +
              (algorithm == Algorithm::Push ? 1 : 2) * profile.signalUs;
  if (algorithm == Algorithm::Multimem)
    return us + 2 * profile.fenceUs + switchTransferUs(profile, collective);
  double peers = collective.members - 1;
  double gbPerS =
      getLinkGbPerS(profile, collective.members) * profile.peerShare;
  // What arrives is then copied or reduced out of the symmetric buffer.
  if (!reducesAll)
    return us + profile.fenceUs +
           transferUs(peers * collective.getChunkBytes(), gbPerS) +
           transferUs(2 * collective.bytes, profile.memoryGbPerS);
  if (algorithm == Algorithm::TwoShot)
    us += peers * profile.fenceUs;
  return us + transferUs(countPasses(profile, collective.members, algorithm) *
                             collective.bytes,
                         gbPerS);
}

double mlir::commfuse::collectiveUs(const TargetProfile &profile,
                                    const Collective &collective,
                                    Method method) {
  // The compiler removes these.
  if (collective.members == 1 || collective.bytes == 0)
    return 0;
  if (auto *algorithm = std::get_if<Algorithm>(&method))
    return *algorithm == Algorithm::Library
               ? libraryUs(profile, collective)
               : peerUs(profile, collective, *algorithm);
  switch (std::get<NcclProtocol>(method)) {
  case NcclProtocol::Ll:
    return protocolUs(
        profile, collective,
        {0, profile.llStepUs, profile.networkLatencyUs, profile.llShare});
  case NcclProtocol::Ll128:
    return protocolUs(
        profile, collective,
        {profile.ll128StartUs, profile.ll128StepUs,
         std::sqrt(profile.networkLatencyUs * profile.networkBulkLatencyUs),
         profile.ll128Share});
  case NcclProtocol::Simple:
    return protocolUs(profile, collective,
                      {profile.simpleStartUs, profile.simpleStepUs,
                       profile.networkBulkLatencyUs, 1});
  case NcclProtocol::Switch:
    return switchUs(profile, collective);
  }
  llvm_unreachable("unknown protocol");
}

Method mlir::commfuse::chooseLibraryMethod(const TargetProfile &profile,
                                           const Collective &collective) {
  return *llvm::min_element(kLibraryMethods, [&](Method a, Method b) {
    return collectiveUs(profile, collective, a) <
           collectiveUs(profile, collective, b);
  });
}

double mlir::commfuse::libraryUs(const TargetProfile &profile,
                                 const Collective &collective) {
  return collectiveUs(profile, collective,
                      chooseLibraryMethod(profile, collective));
}
