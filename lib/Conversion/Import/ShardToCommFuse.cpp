//===- ShardToCommFuse.cpp ------------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Shard/IR/ShardDialect.h"
#include "mlir/Dialect/Shard/IR/ShardOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Verifier.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTSHARDTOCOMMFUSE
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

using Axes = ArrayRef<shard::GridAxis>;

static FailureOr<int64_t> countRanks(shard::GridOp grid) {
  int64_t ranks = 1;
  for (int64_t size : grid.getShape()) {
    if (size < 1)
      return emitError(grid.getLoc())
             << "a grid needs a static, positive shape";
    if (size > abi::kMaxRanks || (ranks *= size) > abi::kMaxRanks)
      return emitError(grid.getLoc())
             << "a program has at most " << abi::kMaxRanks << " ranks";
  }
  return ranks;
}

static GroupsAttr getGroups(shard::GridOp grid, Axes axes) {
  // With the group's axes last, counting through the grid lists each in turn.
  SmallVector<int64_t> order;
  for (int64_t axis : llvm::seq(grid.getRank()))
    if (!llvm::is_contained(axes, axis))
      order.push_back(axis);
  llvm::append_range(order, axes);
  auto strides = applyPermutation(computeStrides(grid.getShape()), order);
  auto counting = computeStrides(applyPermutation(grid.getShape(), order));

  SmallVector<int64_t> ranks;
  for (int64_t position : llvm::seq(computeProduct(grid.getShape())))
    ranks.push_back(linearize(delinearize(position, counting), strides));
  return GroupsAttr::get(grid.getContext(), ranks,
                         shard::collectiveProcessGroupSize(axes, grid));
}

static FailureOr<Reduction> convertReduction(shard::ReductionKind kind,
                                             Location loc) {
  switch (kind) {
  case shard::ReductionKind::Sum:
    return Reduction::Sum;
  case shard::ReductionKind::Average:
    return Reduction::Avg;
  case shard::ReductionKind::Min:
    return Reduction::Min;
  case shard::ReductionKind::Max:
    return Reduction::Max;
  default:
    return emitError(loc) << "unsupported reduction '" << stringifyEnum(kind)
                          << "'; supported: sum, average, min, max";
  }
}

namespace {
/// Builds the replacement of one op on one grid.
class OpConverter {
public:
  OpConverter(Operation *op, shard::GridOp grid)
      : builder(op->getLoc(), op), grid(grid) {}

  LogicalResult convert(shard::AllGatherOp op) {
    return replace(op, AllGatherOp::create(builder, op.getType(), op.getInput(),
                                           op.getGatherAxis().getSExtValue(),
                                           getGroups(grid, op.getGridAxes())));
  }

  LogicalResult convert(shard::AllToAllOp op) {
    return replace(op, AllToAllOp::create(builder, op.getType(), op.getInput(),
                                          op.getSplitAxis().getSExtValue(),
                                          op.getConcatAxis().getSExtValue(),
                                          getGroups(grid, op.getGridAxes())));
  }

  LogicalResult convert(shard::AllReduceOp op) {
    auto slice = op->hasOneUse()
                     ? dyn_cast<shard::AllSliceOp>(*op->user_begin())
                     : nullptr;
    if (slice && slice->getBlock() == op->getBlock() &&
        slice.getGrid() == op.getGrid() &&
        slice.getGridAxes() == op.getGridAxes())
      return replaceByScatter(slice, op, slice.getSliceAxis());

    auto reduction = convertReduction(op.getReduction(), op.getLoc());
    if (failed(reduction))
      return failure();
    return replace(op, AllReduceOp::create(builder, op.getType(), *reduction,
                                           castInput(op),
                                           getGroups(grid, op.getGridAxes()),
                                           AlgorithmsAttr()));
  }

  LogicalResult convert(shard::ReduceScatterOp op) {
    return replaceByScatter(op, op, op.getScatterAxis());
  }

  LogicalResult convert(shard::BroadcastOp op) {
    if (!op.getRootDynamic().empty())
      return emitError(op.getLoc()) << "a broadcast needs a constant root";
    return replace(op, BroadcastOp::create(
                           builder, op.getType(), op.getInput(),
                           linearize(op.getRoot(), computeStrides(getGroupShape(
                                                       op.getGridAxes()))),
                           getGroups(grid, op.getGridAxes())));
  }

  /// Where upstream leaves the result undefined, it is zeros.
  LogicalResult convert(shard::ShiftOp op) {
    int64_t axis = op.getShiftAxis().getSExtValue();
    if (!llvm::is_contained(op.getGridAxes(), axis) || axis < 0 ||
        axis >= grid.getRank())
      return emitError(op.getLoc())
             << "the shift's axis must be one of its grid axes";
    int64_t members = grid.getShape()[axis],
            offset = op.getOffsetAttr().getInt();
    offset = op.getRotate() ? llvm::mod(offset, members)
                            : std::clamp(offset, -members, members);
    auto sources =
        llvm::map_to_vector(llvm::seq(members), [&](int64_t member) -> int64_t {
          int64_t source = op.getRotate() ? llvm::mod(member - offset, members)
                                          : member - offset;
          return source >= 0 && source < members ? source : -1;
        });
    return replace(op,
                   CollectivePermuteOp::create(
                       builder, op.getType(), op.getInput(), sources,
                       getGroups(grid, static_cast<shard::GridAxis>(axis))));
  }

  LogicalResult convert(shard::AllSliceOp op) {
    auto type = cast<RankedTensorType>(op.getType());
    if (!type.hasStaticShape())
      return emitError(op.getLoc()) << "tensors must have static shapes";
    Value member = createIndex(0);
    for (shard::GridAxis axis : op.getGridAxes()) {
      Value scaled = createProduct(member, grid.getShape()[axis]);
      member = arith::AddIOp::create(builder, scaled, createCoordinate(axis));
    }
    int64_t dim = op.getSliceAxis().getSExtValue();
    SmallVector<OpFoldResult> offsets(type.getRank(), builder.getIndexAttr(0));
    offsets[dim] = createProduct(member, type.getDimSize(dim));
    SmallVector<OpFoldResult> strides(type.getRank(), builder.getIndexAttr(1));
    return replace(op,
                   tensor::ExtractSliceOp::create(
                       builder, type, op.getInput(), offsets,
                       getAsIndexOpFoldResult(op.getContext(), type.getShape()),
                       strides));
  }

  LogicalResult convert(shard::ProcessLinearIndexOp op) {
    return replace(op, RankOp::create(builder));
  }

  LogicalResult convert(shard::ProcessMultiIndexOp op) {
    for (auto [index, result] : llvm::enumerate(op.getResults()))
      result.replaceAllUsesWith(createCoordinate(getAxis(op.getAxes(), index)));
    return success();
  }

  LogicalResult convert(shard::GridShapeOp op) {
    for (auto [index, result] : llvm::enumerate(op.getResults()))
      result.replaceAllUsesWith(
          createIndex(grid.getShape()[getAxis(op.getAxes(), index)]));
    return success();
  }

private:
  SmallVector<int64_t> getGroupShape(Axes axes) {
    return llvm::map_to_vector(
        axes, [&](shard::GridAxis axis) { return grid.getShape()[axis]; });
  }

  /// No axes stand for all of them.
  static int64_t getAxis(Axes axes, size_t index) {
    return axes.empty() ? index : axes[index];
  }

  static LogicalResult replace(Operation *op, Operation *replacement) {
    op->replaceAllUsesWith(replacement);
    return verify(replacement);
  }

  template <typename ReducingOp>
  LogicalResult replaceByScatter(Operation *op, ReducingOp reducing,
                                 APInt dim) {
    auto reduction =
        convertReduction(reducing.getReduction(), reducing.getLoc());
    if (failed(reduction))
      return failure();
    return replace(op, ReduceScatterOp::create(
                           builder, op->getResult(0).getType(), *reduction,
                           castInput(reducing), dim.getSExtValue(),
                           getGroups(grid, reducing.getGridAxes())));
  }

  /// Upstream reduces in the result's element type.
  Value castInput(Operation *reducing) {
    Value input = reducing->getOperand(0);
    auto type = dyn_cast<RankedTensorType>(input.getType());
    auto from = dyn_cast<FloatType>(getElementTypeOrSelf(input));
    auto to = dyn_cast<FloatType>(getElementTypeOrSelf(reducing->getResult(0)));
    if (!type || !from || !to || from.getWidth() == to.getWidth())
      return input;
    if (from.getWidth() < to.getWidth())
      return arith::ExtFOp::create(builder, type.clone(to), input);
    return arith::TruncFOp::create(builder, type.clone(to), input);
  }

  Value createIndex(int64_t value) {
    return arith::ConstantIndexOp::create(builder, value);
  }

  Value createProduct(Value value, int64_t factor) {
    return arith::MulIOp::create(builder, value, createIndex(factor));
  }

  Value createCoordinate(int64_t axis) {
    Value rank = RankOp::create(builder);
    Value stride = createIndex(computeStrides(grid.getShape())[axis]);
    Value steps = arith::DivUIOp::create(builder, rank, stride);
    return arith::RemUIOp::create(builder, steps,
                                  createIndex(grid.getShape()[axis]));
  }

  ImplicitLocOpBuilder builder;
  shard::GridOp grid;
};

struct ConvertShardToCommFusePass
    : mlir::commfuse::impl::ConvertShardToCommFuseBase<
          ConvertShardToCommFusePass> {
  void runOnOperation() override {
    SmallVector<Operation *> ops;
    getOperation().walk([&](Operation *op) {
      if (isa_and_present<shard::ShardDialect>(op->getDialect()))
        ops.push_back(op);
    });
    for (Operation *op : ops)
      if (auto grid = dyn_cast<shard::GridOp>(op);
          grid && failed(noteRanks(grid)))
        return signalPassFailure();
    SymbolTableCollection symbols;
    for (Operation *op : ops)
      if (failed(convert(op, symbols)))
        return signalPassFailure();
    for (Operation *op : llvm::reverse(ops))
      op->erase();
  }

  LogicalResult noteRanks(shard::GridOp grid) {
    FailureOr<int64_t> ranks = countRanks(grid);
    if (failed(ranks))
      return failure();
    CommFuseDialect::RanksAttrHelper helper(&getContext());
    IntegerAttr known = helper.getAttr(getOperation());
    if (known && known.getInt() != *ranks)
      return emitError(grid.getLoc())
             << "this grid has " << *ranks << " ranks, but the program has "
             << known.getInt();
    helper.setAttr(getOperation(), Builder(grid).getI64IntegerAttr(*ranks));
    return success();
  }

  /// Leaves `op` without uses.
  static LogicalResult convert(Operation *op, SymbolTableCollection &symbols) {
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case<shard::AllGatherOp, shard::AllToAllOp, shard::AllReduceOp,
              shard::ReduceScatterOp, shard::BroadcastOp, shard::ShiftOp,
              shard::AllSliceOp, shard::GridShapeOp,
              shard::ProcessLinearIndexOp, shard::ProcessMultiIndexOp>(
            [&](auto known) {
              // These ops are pure upstream, so an unused one may go.
              if (op->use_empty())
                return success();
              return OpConverter(op, shard::getGrid(known, symbols))
                  .convert(known);
            })
        .Case<shard::GridOp, shard::ShardingOp>([](auto) { return success(); })
        .Case([&](shard::ShardOp) {
          return emitError(op->getLoc())
                 << "the program is not partitioned yet: run upstream's "
                    "sharding-propagation and shard-partition first";
        })
        .Default([&](Operation *) {
          return emitError(op->getLoc())
                 << "unsupported op '" << op->getName() << "'";
        });
  }
};
} // namespace
