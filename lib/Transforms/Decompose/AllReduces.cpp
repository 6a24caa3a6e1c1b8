//===- AllReduces.cpp - An alternative for each algorithm -----------------===//

#include "Decompose.h"

using namespace mlir;
using namespace mlir::commfuse;

/// A one-shot needs room for every member's whole input.
static constexpr int64_t kMostSpareBytes = 16 << 20;

namespace {
class AllReduceSchedules {
public:
  AllReduceSchedules(ScheduleBuilder &b, AllReduceOpInterface op)
      : b(b), op(op), element(getElementTypeOrSelf(op.getReduced().front())) {
    for (Value tensor : op.getReduced())
      parts.push_back(getLargestType(tensor).getNumElements());
    if (auto fused = dyn_cast<AllReduceNormOp>(*op))
      norm = b.getAttr<sched::NormAttr>(
          fused.getWeight().getType().getNumElements(), fused.getEpsilonAttr(),
          fused.getPlusOne(), static_cast<bool>(fused.getBias()),
          fused.getCentered(),
          getElementTypeOrSelf(fused.getWeight()) != element,
          getElementTypeOrSelf(fused.getResidual()) != element);
  }

  /// With what takes its place on a machine that cannot run it.
  void add(Algorithm algorithm, int64_t limit) {
    if (!b.forGpu || !b.fitsChannel() || algorithm == Algorithm::Library) {
      addAlone(b.forGpu ? Algorithm::Library : algorithm, limit);
      // Ranks that share a process have no NCCL.
      if (b.forGpu && b.fitsChannel())
        addKernel(Algorithm::TwoShot, limit);
      return;
    }
    addKernel(algorithm, limit);
    if (algorithm == Algorithm::Multimem && !op.getRequired())
      addKernel(Algorithm::TwoShot, limit);
  }

  /// Only that one.
  void addAlone(Algorithm algorithm, int64_t limit = 0) {
    if (b.forGpu && algorithm != Algorithm::Library)
      return b.fitsChannel() ? addKernel(algorithm, limit) : void();
    b.alternative(
        stringifyAlgorithm(algorithm), [&] { library(algorithm); }, limit);
  }

private:
  void library(Algorithm algorithm) {
    SmallVector<Value> buffers, elements;
    // A norm's kernel finds the sum where it will put its last result.
    for (size_t first :
         {size_t{0}, size_t{op->getNumOperands()} + (norm ? 1 : 0)})
      for (size_t part : llvm::seq(parts.size()))
        buffers.push_back(b.buffer(first + part));
    for (int64_t part : parts)
      elements.push_back(b.extent(part));
    IntegerAttr shots;
    if (!b.forGpu && algorithm != Algorithm::Library)
      shots = b.getI64IntegerAttr(
          algorithm == Algorithm::Push || algorithm == Algorithm::OneShot ? 1
                                                                          : 2);
    b.step<sched::CollectiveOp>(buffers, elements, ValueRange(),
                                CollectiveKind::AllReduce, element, parts,
                                b.getAttr<ReductionAttr>(op.getReduction()),
                                shots, /*sources=*/nullptr, /*root=*/nullptr);
    if (norm)
      runKernel(Algorithm::Library, /*channel=*/Value());
  }

  void addKernel(Algorithm algorithm, int64_t limit) {
    StringRef name = stringifyAlgorithm(algorithm);
    b.alternative(
        name,
        [&] {
          // Each algorithm has a channel, as a flag must move in every epoch.
          // The kernel's generator lays out its data area.
          auto channel = sched::ChannelOp::create(b, sched::Transport::Peer,
                                                  name, /*bytes=*/0);
          channel.setMulticast(algorithm == Algorithm::Multimem);
          channel.setHoldsEpochs(algorithm == Algorithm::Push);
          runKernel(algorithm, channel);
        },
        limit);
  }

  void runKernel(Algorithm algorithm, Value channel) {
    auto buffers = llvm::map_to_vector(
        llvm::seq(op->getNumOperands() + op->getNumResults()),
        [&](size_t index) { return b.buffer(index); });
    b.step<sched::AllReduceKernelOp>(channel, buffers, algorithm,
                                     op.getReduction(), element, parts, norm);
  }

  ScheduleBuilder &b;
  AllReduceOpInterface op;
  Type element;
  SmallVector<int64_t> parts;
  sched::NormAttr norm;
};
} // namespace

void mlir::commfuse::decompose(ScheduleBuilder &b, AllReduceOpInterface op) {
  AllReduceSchedules schedules(b, op);
  AlgorithmsAttr all = op.getAlgorithmsAttr();
  if (!all)
    all = b.getAttr<AlgorithmsAttr>(Algorithm::Library);
  int64_t largest = getReducedBytes(op.getReduced());
  for (auto [algorithm, bytes] : llvm::zip(all.getChoices(), all.getLimits()))
    if (int64_t limit = bytes / (largest / b.maxBatch);
        limit > 0 && bytes < largest)
      schedules.add(algorithm, limit);
  Algorithm last = all.select(largest);
  schedules.add(last, /*limit=*/0);
  if (b.forGpu && b.fitsChannel() && last != Algorithm::Library &&
      !op.getRequired())
    schedules.addAlone(Algorithm::Library);

  using Role = ScheduleBuilder::Role;
  b.forTuning(Role::Rival, [&] {
    for (Attribute each : getRivals(op)) {
      auto rival = dyn_cast<AlgorithmsAttr>(each);
      if (!rival)
        continue;
      Algorithm algorithm = rival.getChoices().front();
      int64_t bytes =
          rival.getLimits().empty() ? largest : rival.getLimits().front();
      if (algorithm == Algorithm::Push)
        bytes = std::min(bytes, kMostPushBytes);
      if (int64_t limit = bytes / (largest / b.maxBatch))
        schedules.addAlone(algorithm, limit);
    }
  });
  // A kernel that fails its check needs a replacement, even without NCCL. Then
  // comes the reference.
  b.forTuning(Role::Spare, [&] {
    if (b.forGpu && last != Algorithm::Library)
      schedules.addAlone(last == Algorithm::TwoShot &&
                                 largest <= kMostSpareBytes
                             ? Algorithm::OneShot
                             : Algorithm::TwoShot);
    schedules.addAlone(Algorithm::Library);
  });
}
