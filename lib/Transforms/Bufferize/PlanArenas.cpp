//===- PlanArenas.cpp -----------------------------------------------------===//

#include "Stages.h"
#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/Transforms/BufferViewFlowAnalysis.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/DialectResourceBlobManager.h"

#include <map>

namespace mlir::commfuse {
#define GEN_PASS_DEF_PLANARENAS
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

namespace {
/// Positions of ops in a walk, both included.
struct Span {
  int64_t first = std::numeric_limits<int64_t>::max();
  int64_t last = 0;
};

struct Temporary {
  memref::AllocOp alloc;
  /// Breaks ties, so that the layout is the same on every compile.
  size_t number;
  Span live;
  int64_t offset = 0;

  int64_t getBytes() {
    return llvm::alignTo(getSizeInBytes(alloc.getResult()),
                         abi::kArenaAlignment);
  }
};
} // namespace

static SmallVector<Temporary> findTemporaries(func::FuncOp function) {
  DenseMap<Operation *, Span> spans;
  int64_t position = 0;
  function.walk([&](Operation *op, const WalkStage &stage) {
    if (stage.isBeforeAllRegions())
      spans[op].first = ++position;
    if (stage.isAfterAllRegions())
      spans[op].last = position;
  });

  BufferViewFlowAnalysis aliases(function);
  SmallVector<Temporary> temporaries;
  function.walk([&](memref::AllocOp alloc) {
    Span live{spans[alloc].first, spans[alloc].last};
    bool isFirstUse = true;
    for (Value alias : aliases.resolve(alloc)) {
      for (Operation *user : alias.getUsers()) {
        // A use inside a loop that the buffer outlives lasts for all trips.
        while (!user->getParentOp()->isAncestor(alloc))
          user = user->getParentOp();
        Span use = spans[user];
        live.first = isFirstUse ? use.first : std::min(live.first, use.first);
        live.last = std::max(live.last, use.last);
        isFirstUse = false;
      }
    }
    temporaries.push_back({alloc, temporaries.size(), live});
  });
  return temporaries;
}

/// First fit, in order of first use. Returns the size of the arena.
static int64_t placeTemporaries(SmallVector<Temporary> &temporaries) {
  llvm::sort(temporaries, [](const Temporary &a, const Temporary &b) {
    return std::pair(a.live.first, a.number) <
           std::pair(b.live.first, b.number);
  });
  std::multimap<int64_t, Temporary *> liveByOffset;
  int64_t arenaBytes = 0;
  for (Temporary &next : temporaries) {
    std::erase_if(liveByOffset, [&](const auto &entry) {
      return entry.second->live.last < next.live.first;
    });
    for (auto [offset, placed] : liveByOffset) {
      if (next.offset + next.getBytes() <= offset)
        break;
      next.offset = std::max(next.offset, offset + placed->getBytes());
    }
    liveByOffset.emplace(next.offset, &next);
    arenaBytes = std::max(arenaBytes, next.offset + next.getBytes());
  }
  return arenaBytes;
}

static LogicalResult appendConstant(memref::GlobalOp global,
                                    SmallVectorImpl<char> &bytes) {
  Attribute value = global.getInitialValueAttr();
  if (auto resource = dyn_cast_if_present<DenseResourceElementsAttr>(value)) {
    if (static_cast<int64_t>(resource.getData().size()) !=
        getSizeInBytes(global.getType()))
      return emitError(global.getLoc())
             << "the data of this constant is missing, or has the wrong size";
    llvm::append_range(bytes, resource.getData());
    return success();
  }
  auto dense = dyn_cast_if_present<DenseElementsAttr>(value);
  if (!dense)
    return emitError(global.getLoc()) << "constants must be dense";
  if (dense.getElementType().isInteger(1))
    llvm::append_range(bytes, dense.getValues<bool>());
  else
    for (int64_t copies = dense.isSplat() ? dense.size() : 1; copies; --copies)
      llvm::append_range(bytes, dense.getRawData());
  return success();
}

static MemRefType getArenaType(MLIRContext *context, int64_t bytes) {
  return MemRefType::get({bytes}, IntegerType::get(context, 8));
}

static Value appendArena(func::FuncOp function, int64_t bytes) {
  (void)function.insertArgument(function.getNumArguments(),
                                getArenaType(function.getContext(), bytes), {},
                                function.getLoc());
  return function.getArguments().back();
}

static void replaceByView(Operation *op, Value arena, int64_t offset) {
  IRRewriter rewriter(op);
  Value shift = arith::ConstantIndexOp::create(rewriter, op->getLoc(), offset);
  rewriter.replaceOpWithNewOp<memref::ViewOp>(op, op->getResult(0).getType(),
                                              arena, shift, op->getOperands());
}

static void createConstantsGlobal(ModuleOp module, ArrayRef<char> bytes) {
  auto builder = OpBuilder::atBlockBegin(module.getBody());
  MemRefType type = getArenaType(module.getContext(), bytes.size());
  auto value = DenseElementsAttr::getFromRawBuffer(
      RankedTensorType::get(type.getShape(), type.getElementType()), bytes);
  memref::GlobalOp::create(builder, module.getLoc(), abi::kConstantsSymbol,
                           /*sym_visibility=*/{}, type, value,
                           /*constant=*/true,
                           builder.getI64IntegerAttr(abi::kArenaAlignment));
}

namespace {
struct PlanArenasPass : mlir::commfuse::impl::PlanArenasBase<PlanArenasPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    if (failed(verifyInlined(module)) || failed(verifyBounds(module)))
      return signalPassFailure();
    WalkResult walk = module.walk([&](memref::GetGlobalOp op) -> WalkResult {
      if (op->getParentOfType<func::FuncOp>())
        return success();
      return emitError(op.getLoc()) << "a constant must be inside a function";
    });
    if (walk.wasInterrupted())
      return signalPassFailure();
    SmallVector<char, 0> constants;
    llvm::StringMap<int64_t> constantOffsets;
    for (auto global :
         llvm::make_early_inc_range(module.getOps<memref::GlobalOp>())) {
      constants.resize(llvm::alignTo(constants.size(), abi::kArenaAlignment));
      constantOffsets[global.getSymName()] = constants.size();
      if (failed(appendConstant(global, constants)))
        return signalPassFailure();
      global.erase();
    }
    if (!constants.empty())
      createConstantsGlobal(module, constants);

    for (auto function : module.getOps<func::FuncOp>()) {
      if (function.isExternal())
        continue;
      SmallVector<Temporary> temporaries = findTemporaries(function);
      Value scratch = appendArena(function, placeTemporaries(temporaries));
      for (Temporary &temporary : temporaries)
        replaceByView(temporary.alloc, scratch, temporary.offset);
      Value constantArena = appendArena(function, constants.size());
      function.walk([&](memref::GetGlobalOp op) {
        replaceByView(op, constantArena, constantOffsets[op.getName()]);
      });
    }
  }
};
} // namespace
