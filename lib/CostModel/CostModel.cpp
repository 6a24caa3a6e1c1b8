//===- CostModel.cpp - The times of ops, fused and not --------------------===//

#include "commfuse/CostModel/CostModel.h"
#include "commfuse-rt/Pieces.h"
#include "commfuse/CostModel/Kernels.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::commfuse;

Fusion Fusion::of(AllGatherGemmOp op) {
  return {LaunchKind::AllGatherGemm, op.getGroups(), op.getProducts(),
          static_cast<bool>(op.getGathered())};
}

Fusion Fusion::of(GemmReduceScatterOp op) {
  return {LaunchKind::GemmReduceScatter, op.getGroups(), op.getProducts()};
}

double Fusion::getChunkBytes() const {
  GemmSize size = GemmSize::of(products.front());
  return size.m / groups.getSize() *
         (kind == LaunchKind::AllGatherGemm ? size.k * size.inputBytes
                                            : size.n * size.resultBytes);
}

int64_t CostModel::countNodes(GroupsAttr groups) const {
  int64_t most = 1;
  for (int64_t index : llvm::seq(groups.getNumGroups())) {
    llvm::SmallDenseSet<int64_t> nodes;
    for (int64_t rank : groups.getGroup(index))
      nodes.insert(rank / profile.ranksPerNode);
    most = std::max<int64_t>(most, nodes.size());
  }
  return most;
}

double CostModel::streamingUs(double bytes) const {
  return commfuse::streamingUs(profile, bytes);
}

double CostModel::copiesUs(ArrayRef<LayoutCopy> copies) const {
  double us = 0;
  for (const LayoutCopy &copy : copies)
    us += streamingUs(2 * copy.bytes);
  return us;
}

double CostModel::libraryGemmUs(ProductAttr product) const {
  return commfuse::libraryGemmUs(profile, GemmSize::of(product));
}

double CostModel::generatedGemmUs(ProductAttr product, TileAttr tile) const {
  return profile.launchUs + TiledGemm(profile, product, tile).us;
}

static double bytesOf(Value value) {
  return isa<ShapedType>(value.getType()) ? getSizeInBytes(value) : 0;
}

/// The scalar ops that `op` carries out at the largest batch.
static double countScalarOps(linalg::LinalgOp op) {
  SmallVector<int64_t> trips(op.getNumLoops(), 1);
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<ShapedType>(operand.get().getType()))
      continue;
    for (auto [index, size] :
         llvm::zip_equal(op.getMatchingIndexingMap(&operand).getResults(),
                         getLargestType(operand.get()).getShape()))
      if (auto loop = dyn_cast<AffineDimExpr>(index))
        trips[loop.getPosition()] = size;
  }
  double body = op.getBlock()->getOperations().size() - 1;
  return llvm::accumulate(trips, body, std::multiplies<double>());
}

double CostModel::localOpUs(Operation *op) const {
  return TypeSwitch<Operation *, double>(op)
      .Case([&](linalg::LinalgOp structured) {
        llvm::SmallDenseSet<Value> touched;
        touched.insert_range(op->getResults());
        for (OpOperand &operand : op->getOpOperands())
          if (structured.payloadUsesValueFromOperand(&operand))
            touched.insert(operand.get());
        double bytes = llvm::sum_of(llvm::map_range(touched, bytesOf), 0.0);
        return std::max(streamingUs(bytes),
                        profile.launchUs + countScalarOps(structured) /
                                               (profile.f32Tflops * 1e6));
      })
      .Case([&](linalg::SoftmaxOp softmax) {
        // The maximum, the exponentials, their sum and the quotients.
        double bytes = bytesOf(softmax.getInput());
        return 2 * (streamingUs(bytes) + streamingUs(2 * bytes));
      })
      .Case<tensor::InsertSliceOp, tensor::PadOp, tensor::ConcatOp>([&](auto) {
        Value moved = isa<tensor::InsertSliceOp>(op) ? op->getOperand(0)
                                                     : op->getResult(0);
        return streamingUs(2 * bytesOf(moved));
      })
      .Default(0.0);
}

std::optional<Collective> CostModel::getCollective(Operation *op) const {
  auto plain = [&](LaunchKind kind) -> Collective {
    GroupsAttr groups = cast<CollectiveOpInterface>(op).getGroups();
    return {kind, groups.getSize(), countNodes(groups),
            std::max(bytesOf(op->getOperand(0)), bytesOf(op->getResult(0)))};
  };
  return TypeSwitch<Operation *, std::optional<Collective>>(op)
      .Case([&](AllGatherOp) { return plain(LaunchKind::AllGather); })
      .Case([&](ReduceScatterOp) { return plain(LaunchKind::ReduceScatter); })
      .Case([&](AllReduceOpInterface reduce) {
        Collective collective = plain(LaunchKind::AllReduce);
        collective.bytes = getReducedBytes(reduce.getReduced());
        return collective;
      })
      .Case([&](AllToAllOp) { return plain(LaunchKind::AllToAll); })
      .Case<AllGatherGemmOp, GemmReduceScatterOp>(
          [&](auto fused) { return getCollective(Fusion::of(fused)); })
      .Default(std::nullopt);
}

Collective CostModel::getCollective(const Fusion &fusion) const {
  int64_t members = fusion.groups.getSize();
  return {fusion.kind == LaunchKind::AllGatherGemm ? LaunchKind::AllGather
                                                   : LaunchKind::ReduceScatter,
          members, countNodes(fusion.groups), members * fusion.getChunkBytes()};
}

double CostModel::unfusedUs(const Fusion &fusion) const {
  double us = libraryUs(profile, getCollective(fusion));
  for (ProductAttr product : fusion.products)
    us += libraryGemmUs(product);
  if (size_t terms = fusion.products.size();
      fusion.kind == LaunchKind::GemmReduceScatter && terms > 1)
    us += streamingUs((terms + 1) * getCollective(fusion).bytes);
  return us;
}

/// Across nodes, the library moves one piece while another is multiplied.
static FusedTimes timePieces(const CostModel &model, const Fusion &fusion) {
  const TargetProfile &profile = model.getProfile();
  bool gathers = fusion.kind == LaunchKind::AllGatherGemm;
  Collective collective = model.getCollective(fusion);
  int64_t pieces = profile.isGpu()
                       ? ::commfuse::abi::countPieces(
                             fusion.products.front().getM(), collective.members)
                       : collective.members;
  if (pieces == 1) {
    double end = model.unfusedUs(fusion), us = libraryUs(profile, collective);
    double start = gathers ? 0 : end - us;
    return {end, start, start + us, end, /*hostCalls=*/2};
  }

  // On CPUs a piece is one member's chunk, and all messages leave unasked.
  Exchange exchange{libraryUs(profile, collective) / pieces, /*share=*/0};
  collective.bytes /= pieces;
  if (profile.isGpu())
    exchange = {libraryUs(profile, collective), profile.overlapShare};
  double compute =
      fusion.returnsGathered ? model.streamingUs(2 * collective.bytes) : 0;
  for (ProductAttr product : fusion.products) {
    GemmSize size = GemmSize::of(product);
    size.m /= pieces;
    compute += libraryGemmUs(profile, size);
    // A piece has rows of every member, which a copy brings together or apart.
    if (profile.isGpu())
      compute += model.streamingUs(
          2 * size.m *
          (gathers ? size.n * size.resultBytes : size.k * size.inputBytes));
  }
  double end = exchange.us + pieces * compute +
               (pieces - 1) * exchange.getDelayUs(compute);
  int64_t hostCalls =
      profile.isGpu() ? pieces * (1 + 2 * fusion.products.size()) : 1;
  if (gathers)
    return {end, 0, std::min(pieces * exchange.us, end - compute), end,
            hostCalls};
  return {end, compute, end, end, hostCalls};
}

FusedTimes CostModel::timeFused(const Fusion &fusion, TileAttr tile) const {
  if (!tile && spansNodes(fusion.groups))
    return timePieces(*this, fusion);
  bool gathers = fusion.kind == LaunchKind::AllGatherGemm;
  if (profile.isGpu() && tile)
    return gathers ? timeAllGatherGemm(fusion, tile)
                   : timeGemmReduceScatter(fusion, tile);
  // Nothing overlaps on CPUs, but the GEMM works in shared memory, which saves
  // a copy unless the gathered value is wanted too.
  double library = libraryUs(profile, getCollective(fusion));
  double sent = fusion.getChunkBytes() * (fusion.groups.getSize() - 1);
  double saved =
      fusion.returnsGathered
          ? 0
          : std::min(library / 2, transferUs(2 * sent, profile.memoryGbPerS));
  double end = unfusedUs(fusion) - saved, exchange = library - saved;
  double start = gathers ? 0 : end - exchange;
  return {end, start, start + exchange, end, /*hostCalls=*/1};
}

FusedTimes CostModel::timeAllGatherGemm(const Fusion &fusion,
                                        TileAttr tile) const {
  int64_t members = fusion.groups.getSize();
  TiledGemm gemm(profile, fusion.products, tile, fusion.kind, members);
  // A kernel of its own checks that the peers have done with their buffers.
  double start = profile.fusedStartUs + profile.launchUs;
  // Two copies a shard: its rows, and the signal.
  double shard =
      2 * profile.peerCopyUs +
      transferUs(fusion.getChunkBytes(),
                 getLinkGbPerS(profile, members) * profile.copyEngineShare);
  double arrived = start + (members - 1) * shard;
  // The tiles that read the last shard cannot begin before it is in.
  double tail = std::max(gemm.us * std::ceil(gemm.tileRows / members) /
                             std::max(gemm.tileRows, 1.0),
                         gemm.getWaveUs());
  double gemmEnd = std::max(start + profile.launchUs + gemm.us,
                            arrived + profile.signalUs + tail);
  double collecting = fusion.returnsGathered
                          ? streamingUs(2 * members * fusion.getChunkBytes())
                          : 0;
  return {gemmEnd, start, arrived, gemmEnd + collecting,
          /*hostCalls=*/2 * members + fusion.returnsGathered};
}

FusedTimes CostModel::timeGemmReduceScatter(const Fusion &fusion,
                                            TileAttr tile) const {
  int64_t members = fusion.groups.getSize();
  TiledGemm gemm(profile, fusion.products, tile, fusion.kind, members);
  double start = profile.fusedStartUs + profile.launchUs;
  double chunk = fusion.getChunkBytes();
  double sending =
      transferUs((members - 1) * chunk,
                 getLinkGbPerS(profile, members) * profile.peerShare);
  // The links idle during the first wave, and the last wave's results leave
  // after it. Blocks stall while the links are full.
  double firstSent = start + gemm.getWaveUs();
  double sent = std::max(firstSent + sending,
                         start + gemm.us + sending / std::max(gemm.waves, 1.0));
  double gemmEnd = sent + (members - 1) * profile.fenceUs + profile.signalUs;
  return {gemmEnd, firstSent, sent,
          gemmEnd + streamingUs((members + 1) * chunk), /*hostCalls=*/2};
}
