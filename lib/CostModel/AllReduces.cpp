//===- AllReduces.cpp - The times of the all-reduce algorithms ------------===//

#include "commfuse/CostModel/AllReduces.h"
#include "commfuse/CostModel/Kernels.h"
#include "commfuse/CostModel/Measurements.h"
#include "commfuse/CostModel/SizeSwitch.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::formatv;

/// Temporaries lie in the symmetric buffer; the caller's tensors do not.
static bool isTemporary(Value tensor) {
  while (isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
      tensor.getDefiningOp()))
    tensor = tensor.getDefiningOp()->getOperand(0);
  return tensor.getDefiningOp() &&
         !tensor.getDefiningOp<tensor::ExtractSliceOp>() &&
         llvm::none_of(tensor.getUsers(), llvm::IsaPred<func::ReturnOp>);
}

AllReduceModel AllReduceModel::of(AllReduceOpInterface op,
                                  const CostModel &model) {
  GroupsAttr groups = cast<CollectiveOpInterface>(*op).getGroups();
  auto isStaged = [](ValueRange tensors) {
    return tensors.size() != 1 || !isTemporary(tensors.front());
  };
  return {model.getProfile(),
          groups.getSize(),
          model.countNodes(groups),
          op.getReduction(),
          getElementTypeOrSelf(op.getReduced().front()),
          isStaged(op.getReduced()) + isStaged(op->getResults()),
          isa<AllReduceNormOp>(*op)};
}

std::string AllReduceModel::explainUnavailable(Algorithm algorithm) const {
  if (algorithm == Algorithm::Library)
    return "";
  if (algorithm == Algorithm::Multimem && !profile.multicast)
    return formatv("{0} has no NVSwitch multicast", profile.name);
  if (algorithm == Algorithm::Push && !profile.isGpu())
    return "CPUs have no push kernel";
  if (std::string why = explainNoPeers(profile, members, nodes); !why.empty())
    return why;
  return explainUnsuitable(algorithm, reduction, element, members);
}

SmallVector<Algorithm>
AllReduceModel::keepAvailable(ArrayRef<Algorithm> algorithms) const {
  return llvm::filter_to_vector(algorithms, [&](Algorithm algorithm) {
    return explainUnavailable(algorithm).empty();
  });
}

std::optional<double> AllReduceModel::findMeasuredUs(Algorithm algorithm,
                                                     int64_t bytes) const {
  if (nodes > 1 || profile.measurements.empty())
    return std::nullopt;
  return profile.findMeasuredUs(
      nameForMeasuring(reduction, element, hasNorm, members, bytes),
      stringifyAlgorithm(algorithm));
}

Exchange AllReduceModel::predict(Algorithm algorithm, int64_t bytes) const {
  if (std::optional<double> us = findMeasuredUs(algorithm, bytes))
    return {*us, algorithm == Algorithm::Library
                     ? profile.overlapShare
                     : getKernelShare(profile, algorithm, bytes)};
  Collective collective{CollectiveKind::AllReduce, members, nodes,
                        static_cast<double>(bytes)};
  if (algorithm == Algorithm::Library) {
    double us = libraryUs(profile, collective);
    // On CPUs it is one of these two.
    if (!profile.isGpu() && nodes == 1 && profile.peerAccess)
      us = std::min(collectiveUs(profile, collective, Algorithm::OneShot),
                    collectiveUs(profile, collective, Algorithm::TwoShot));
    return {us + (hasNorm ? streamingUs(profile, 4.0 * bytes) : 0),
            profile.overlapShare};
  }
  // Passes over the message in local memory, besides the algorithm's own.
  double passes = hasNorm ? 2 : 0;
  if (algorithm == Algorithm::Multimem)
    passes += 2 * stagingCopies;
  else if (algorithm == Algorithm::TwoShot && profile.isGpu())
    passes += 2;
  // The closed forms are fitted to others' kernels. Ours end an epoch with a
  // count of their blocks, and all but push then release the data area with a
  // fence.
  double endingUs =
      !profile.isGpu()
          ? 0
          : profile.memoryLatencyUs +
                (algorithm == Algorithm::Push ? 0 : profile.fenceUs);
  return {collectiveUs(profile, collective, algorithm) + endingUs +
              transferUs(passes * bytes, profile.memoryGbPerS),
          getKernelShare(profile, algorithm, bytes)};
}

Algorithm AllReduceModel::choose(ArrayRef<Algorithm> candidates, int64_t bytes,
                                 double independentUs) const {
  auto weigh = [&](Algorithm algorithm) {
    double us = predict(algorithm, bytes).getDelayUs(independentUs);
    bool isPredicted = !findMeasuredUs(algorithm, bytes);
    if (isPredicted && algorithm == Algorithm::Library && profile.isGpu())
      us *= 1 - profile.modelError;
    return std::pair(isPredicted, us);
  };
  return *llvm::min_element(candidates, [&](Algorithm a, Algorithm b) {
    return weigh(a) < weigh(b);
  });
}

AlgorithmsAttr AllReduceModel::chooseForEachSize(ArrayRef<Algorithm> candidates,
                                                 int64_t unitBytes,
                                                 int64_t mostUnits) const {
  SizeSwitch<Algorithm> best(mostUnits, [&](int64_t units) {
    return choose(candidates, units * unitBytes);
  });
  for (int64_t &limit : best.limits)
    limit *= unitBytes;
  return AlgorithmsAttr::get(element.getContext(), best.choices, best.limits);
}
