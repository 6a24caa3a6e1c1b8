//===- OutlineKernels.cpp -------------------------------------------------===//

#include "Distribution.h"
#include "IndexUpdates.h"
#include "Transforms/Bufferize/HostLoads.h"
#include "Transforms/Bufferize/Stages.h"
#include "Transforms/Bufferize/Views.h"
#include "Transforms/Decompose/ScheduleTable.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Target/Chips.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/GPU/Utils/GPUUtils.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_OUTLINEKERNELS
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static constexpr int64_t kLoopThreads = 256;

/// The argument or place in an arena that `buffer` lies in, if that is certain.
static Value getStorage(Value buffer) {
  while (Value source = getViewedBuffer(buffer))
    buffer = source;
  auto argument = dyn_cast<BlockArgument>(buffer);
  bool isCertain = argument
                       ? isa<func::FuncOp>(argument.getOwner()->getParentOp())
                       : isa<memref::ViewOp>(buffer.getDefiningOp());
  return isCertain ? buffer : nullptr;
}

static bool suitsCopyEngine(linalg::CopyOp copy) {
  Value from = copy.getInputs()[0], to = copy.getOutputs()[0];
  return isa<MemRefType>(from.getType()) &&
         !isa<scf::ExecuteRegionOp>(copy->getParentOp()) &&
         getElementTypeOrSelf(from) == getElementTypeOrSelf(to) &&
         isDense(from) && isDense(to) && getStorage(from) && getStorage(to) &&
         getStorage(from) != getStorage(to);
}

/// An op shares a wrapper with nothing but the loads that it needs.
static LogicalResult verifyAccess(Operation *op) {
  auto wrapper = dyn_cast<scf::ExecuteRegionOp>(op->getParentOp());
  if (wrapper &&
      (wrapper.getNumResults() != 0 || !wrapper.getRegion().hasOneBlock() ||
       llvm::any_of(*op->getBlock(), [&](Operation &other) {
         return &other != op &&
                isa<linalg::LinalgOp, memref::StoreOp, IndexUpdateOp>(other);
       })))
    return emitError(wrapper.getLoc()) << "this region must be inlined first";
  return verifyBufferized(op);
}

static void unwrap(scf::ExecuteRegionOp wrapper) {
  IRRewriter rewriter(wrapper);
  Block *body = &wrapper.getRegion().front();
  rewriter.eraseOp(body->getTerminator());
  rewriter.inlineBlockBefore(body, wrapper);
  rewriter.eraseOp(wrapper);
}

/// Moves the loads that were wrapped with an op, and all that follows from
/// them, into its kernel.
static void moveLoadsInside(gpu::LaunchOp launch) {
  auto wrapper = dyn_cast<scf::ExecuteRegionOp>(launch->getParentOp());
  if (!wrapper)
    return;
  DenseSet<Value> loaded = findLoadedValues(wrapper);
  Operation *first = &launch.getBody().front().front();
  for (Operation &op : llvm::make_early_inc_range(*launch->getBlock()))
    if (op.getNumResults() > 0 && loaded.contains(op.getResult(0)))
      op.moveBefore(first);
  unwrap(wrapper);
}

/// A kernel takes buffers as bare pointers, so it rebuilds each view from its
/// base, offset and strides.
static void rebuildViewsInside(gpu::LaunchOp launch) {
  SetVector<Value> captured;
  getUsedValuesDefinedAbove(launch.getBody(), captured);
  for (Value view : captured) {
    auto type = dyn_cast<MemRefType>(view.getType());
    if (!type || (type.getLayout().isIdentity() && type.hasStaticShape()))
      continue;
    ImplicitLocOpBuilder builder(launch.getLoc(), launch);
    auto parts = memref::ExtractStridedMetadataOp::create(builder, view);
    builder.setInsertionPointToStart(&launch.getBody().front());
    Value rebuilt = memref::ReinterpretCastOp::create(
        builder, type, parts.getBaseBuffer(), parts.getConstifiedMixedOffset(),
        parts.getConstifiedMixedSizes(), parts.getConstifiedMixedStrides());
    replaceAllUsesInRegionWith(view, rebuilt, launch.getBody());
  }
}

namespace {
class KernelOutliner {
public:
  explicit KernelOutliner(ModuleOp module)
      : module(module), rewriter(module.getContext()),
        table(module, /*forGpu=*/true) {}

  LogicalResult outline(linalg::LinalgOp op) {
    rewriter.setInsertionPoint(op);
    if (llvm::is_contained(op.getStaticLoopRanges(), 0)) {
      erase(op);
      return success();
    }
    if (auto copy = dyn_cast<linalg::CopyOp>(*op);
        copy && suitsCopyEngine(copy)) {
      executeCopy(copy);
      return success();
    }

    return outlineLoops(putParallelLoopsFirst(op));
  }

  LogicalResult outlineLoops(linalg::GenericOp op) {
    auto distribution = Distribution::choose(op);
    rewriter.setInsertionPoint(op);
    SmallVector<OpFoldResult> sizes;
    int64_t points = 1;
    unsigned parallel = op.getNumParallelLoops();
    for (unsigned loop :
         llvm::seq(distribution.accumulates ? op.getNumLoops() : parallel)) {
      Value operand;
      unsigned dim;
      (void)op.mapIterationSpaceDimToOperandDim(loop, operand, dim);
      int64_t size = getLargestType(operand).getDimSize(dim);
      if (cast<ShapedType>(operand.getType()).isDynamicDim(dim))
        sizes.push_back(
            ExtentOp::create(rewriter, op.getLoc(), size).getResult());
      else
        sizes.push_back(rewriter.getIndexAttr(size));
      if (loop < parallel &&
          (llvm::MulOverflow(points, size, points) ||
           points / kLoopThreads >= INT32_MAX / distribution.lanes))
        return emitError(op.getLoc())
               << "this op needs more threads than a GPU grid has";
    }
    auto launch = [&](linalg::GenericOp generic, const Distribution &how) {
      moveIntoKernel(
          generic, points * how.lanes * how.parts / how.pointsPerThread,
          llvm::any_of(ArrayRef(sizes).take_front(parallel),
                       llvm::IsaPred<Value>),
          [&](Value thread) { how.lower(rewriter, generic, sizes, thread); });
    };
    if (distribution.parts == 1) {
      launch(op, distribution);
      return success();
    }
    distribution.partials =
        findPartials(getElementTypeOrSelf(op.getDpsInits().front()),
                     points * distribution.parts);
    launch(cast<linalg::GenericOp>(rewriter.clone(*op)), distribution);
    launch(op, distribution.forJoining());
    return success();
  }

  void outline(memref::StoreOp op) {
    moveIntoKernel(op, 1, /*threadsVary=*/false, [](Value) {});
  }

  LogicalResult outline(IndexUpdateOp op) {
    int64_t threads = op.countSliceElements() * op.countOwners();
    if (threads / kLoopThreads >= INT32_MAX)
      return emitError(op.getLoc())
             << "this op needs more threads than a GPU grid has";
    if (op.getDest().getType().getNumElements() == 0 ||
        op.getUpdates().getType().getNumElements() == 0)
      erase(op);
    else
      moveIntoKernel(op, threads, /*threadsVary=*/false,
                     [&](Value thread) { lowerForThread(op, thread); });
    return success();
  }

private:
  void erase(Operation *op) {
    Operation *parent = op->getParentOp();
    rewriter.eraseOp(isa<scf::ExecuteRegionOp>(parent) ? parent : op);
  }

  /// A rank's kernels run one at a time, so reductions share this room.
  memref::GlobalOp findPartials(Type element, int64_t count) {
    auto type = MemRefType::get(llvm::PowerOf2Ceil(count), element);
    memref::GlobalOp &global = partials[type];
    if (!global) {
      auto builder =
          OpBuilder::atBlockBegin(getOrCreateKernelModule(module).getBody());
      global = memref::GlobalOp::create(
          builder, module.getLoc(),
          ("partials_" + Twine(partials.size())).str(),
          /*sym_visibility=*/nullptr, type, builder.getUnitAttr(),
          /*constant=*/false, /*alignment=*/nullptr);
    }
    return global;
  }

  linalg::GenericOp putParallelLoopsFirst(linalg::LinalgOp op) {
    auto generic = dyn_cast<linalg::GenericOp>(*op);
    if (!generic) {
      generic = linalg::GenericOp::create(
          rewriter, op.getLoc(), op.getDpsInputs(), op.getDpsInits(),
          op.getIndexingMapsArray(), op.getIteratorTypesArray());
      generic.getRegion().takeBody(op->getRegion(0));
      rewriter.eraseOp(op);
    }
    SmallVector<unsigned> order;
    generic.getParallelDims(order);
    generic.getReductionDims(order);
    if (!llvm::is_sorted(order))
      (void)linalg::interchangeGenericOp(rewriter, generic, order);
    return generic;
  }

  /// `distribute` rewrites `op`, once it is in the kernel, for one thread.
  void moveIntoKernel(Operation *op, int64_t threads, bool threadsVary,
                      function_ref<void(Value)> distribute) {
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    auto index = [&](int64_t value) -> Value {
      return arith::ConstantIndexOp::create(builder, value);
    };
    int64_t blockSize = std::min(threads, kLoopThreads);
    int64_t blocks = llvm::divideCeil(threads, blockSize);
    Value one = index(1), gridX = index(blocks), blockX = index(blockSize);
    Value busy =
        threadsVary ? ExtentOp::create(builder, threads) : index(threads);
    auto launch =
        gpu::LaunchOp::create(builder, gridX, one, one, blockX, one, one);

    builder.setInsertionPointToStart(&launch.getBody().front());
    Value first =
        arith::MulIOp::create(builder, launch.getBlockIds().x, blockX);
    Value thread =
        arith::AddIOp::create(builder, first, launch.getThreadIds().x);
    Value hasWork =
        arith::CmpIOp::create(builder, arith::CmpIPredicate::ult, thread, busy);
    auto guard = scf::IfOp::create(builder, hasWork);
    gpu::TerminatorOp::create(builder);
    op->moveBefore(guard.thenYield());
    distribute(thread);

    moveLoadsInside(launch);
    rebuildViewsInside(launch);
    (void)sinkOperationsIntoLaunchOp(launch, llvm::IsaPred<arith::ConstantOp>);
    SmallVector<Value> parameters;
    StringAttr name = keepOnce(outlineKernelFunc(launch, "map", parameters));
    rewriter.setInsertionPoint(launch);
    auto kernel = sched::KernelAttr::get(name, blocks, blockSize);
    auto build = [&](ScheduleBuilder &b) {
      b.alternative("kernel", [&] {
        b.step<sched::DispatchOp>((b.extent(threads) + (blockSize - 1)) /
                                      blockSize,
                                  b.getArguments(), kernel);
      });
    };
    table
        .execute(
            rewriter, launch.getLoc(),
            {"kernel", /*groups=*/nullptr,
             threadsVary ? getMaxBatch(launch) : 1,
             rewriter.getArrayAttr({kernel, rewriter.getIndexAttr(threads)}),
             build},
            parameters, ValueRange())
        .setInPlace(true);
    rewriter.eraseOp(launch);
  }

  void executeCopy(linalg::CopyOp copy) {
    Value to = copy.getOutputs()[0];
    auto build = [&](ScheduleBuilder &b) {
      b.alternative("library", [&] {
        Value source = b.buffer(0), target = b.buffer(1);
        b.copy(source, target, b.extent(getSizeInBytes(to)));
      });
    };
    table.execute(
        rewriter, copy.getLoc(),
        {"copy", /*groups=*/nullptr, getMaxBatchOf(to), /*key=*/nullptr, build},
        copy.getInputs(), to);
    rewriter.eraseOp(copy);
  }

  StringAttr keepOnce(gpu::GPUFuncOp kernel) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    kernel.print(stream,
                 OpPrintingFlags().useLocalScope().printGenericOpForm());
    auto [entry, isNew] = namesByText.try_emplace(text);
    if (!isNew) {
      kernel.erase();
      return entry->second;
    }
    entry->second = rewriter.getStringAttr("map_" + Twine(namesByText.size()));
    kernel.setName(entry->second);
    getOrCreateKernelModule(module).push_back(kernel);
    return entry->second;
  }

  ModuleOp module;
  IRRewriter rewriter;
  ScheduleTable table;
  llvm::StringMap<StringAttr> namesByText;
  DenseMap<Type, memref::GlobalOp> partials;
};

struct OutlineKernelsPass
    : mlir::commfuse::impl::OutlineKernelsBase<OutlineKernelsPass> {
  void runOnOperation() override {
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    SmallVector<Operation *> accesses;
    for (auto function : getOperation().getOps<func::FuncOp>())
      function.walk<WalkOrder::PreOrder>([&](Operation *op) {
        bool isOnHost = !isa<scf::ExecuteRegionOp>(op->getParentOp());
        if (!isa<linalg::LinalgOp, memref::StoreOp, IndexUpdateOp>(op) &&
            !(isa<memref::LoadOp>(op) && isOnHost))
          return WalkResult::advance();
        accesses.push_back(op);
        return WalkResult::skip();
      });

    if (!llvm::all_of(accesses, [](Operation *op) {
          return succeeded(verifyAccess(op));
        }))
      return signalPassFailure();

    KernelOutliner outliner(getOperation());
    for (Operation *op : accesses) {
      if (isa<memref::LoadOp>(op)) {
        emitError(op->getLoc())
            << "a GPU's host cannot load; run commfuse-legalize-buffers=gpu";
        return signalPassFailure();
      }
      auto update = dyn_cast<IndexUpdateOp>(op);
      if (auto store = dyn_cast<memref::StoreOp>(op))
        outliner.outline(store);
      else if (failed(update ? outliner.outline(update)
                             : outliner.outline(cast<linalg::LinalgOp>(op))))
        return signalPassFailure();
    }
  }
};
} // namespace
