//===- SchedToLLVM.cpp - Functions as abi::Entry --------------------------===//

#include "HostCode.h"
#include "Transforms/Bufferize/Stages.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Conversion/LLVMCommon/MemRefBuilder.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTSCHEDTOLLVM
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static LogicalResult verifyEntry(func::FuncOp function,
                                 const DenseSet<StringRef> &called) {
  if (function.getNumResults() != 0 ||
      !llvm::all_of(function.getArgumentTypes(), llvm::IsaPred<MemRefType>))
    return emitError(function.getLoc())
           << "a public function must take buffers, and return nothing";
  if (failed(verifyBufferized(function)))
    return failure();
  if (called.contains(function.getName()))
    return emitError(function.getLoc()) << "a public function cannot be called";
  return success(llvm::all_of(function.getArguments(), [](Value buffer) {
    if (!varies(buffer) || findBound(buffer))
      return true;
    emitError(buffer.getLoc()) << "this buffer's size has no bound";
    return false;
  }));
}

namespace {
class EntryConverter {
public:
  EntryConverter(func::FuncOp function, const LLVMTypeConverter &types)
      : function(function), types(types),
        builder(function.getLoc(), function.getContext()),
        pointer(builder.getType<LLVM::LLVMPointerType>()),
        word(builder.getI64Type()), status(builder.getI32Type()) {}

  void convert(const DenseMap<Operation *, int32_t> &indices) {
    SmallVector<Operation *> calls;
    unsigned mostOperands = 1;
    function.walk([&](Operation *op) {
      if (!isa<sched::ExecuteOp, sched::JoinOp>(op))
        return;
      calls.push_back(op);
      mostOperands = std::max(mostOperands, op->getNumOperands());
    });
    convertSignature();
    builder.setInsertionPointToStart(&function.front());
    operandArray = LLVM::AllocaOp::create(builder, pointer, word,
                                          createInteger(word, mostOperands));

    function.walk([&](func::ReturnOp exit) {
      builder.setInsertionPoint(exit);
      exit->setOperands(createInteger(status, 0));
    });
    if (calls.empty())
      return;
    failureExit = builder.createBlock(&function.getBody(), function.end(),
                                      status, function.getLoc());
    func::ReturnOp::create(builder, failureExit->getArgument(0));
    // Splitting blocks from the end moves each op once.
    for (Operation *op : llvm::reverse(calls)) {
      if (auto join = dyn_cast<sched::JoinOp>(op))
        convertCall(op, ~indices.lookup(join.getStart()), {});
      else
        convertCall(op, indices.lookup(op), op->getOperands());
    }
  }

private:
  void convertSignature() {
    Block &entry = function.front();
    SmallVector<BlockArgument> buffers(entry.getArguments());
    Location loc = function.getLoc();
    run = entry.addArgument(pointer, loc);
    context = entry.addArgument(pointer, loc);
    Value table = entry.addArgument(pointer, loc);
    Value rank = entry.addArgument(word, loc);
    batch = entry.addArgument(word, loc);

    // At each use: addresses that all stayed live would be slow to compile.
    for (BlockArgument buffer : buffers)
      for (OpOperand &use : llvm::make_early_inc_range(buffer.getUses())) {
        builder.setInsertionPoint(use.getOwner());
        Value address = LLVM::LoadOp::create(
            builder, pointer, createSlot(table, buffer.getArgNumber()));
        use.set(
            createCast(buffer.getType(), createDescriptor(buffer, address)));
      }
    entry.eraseArguments(0, buffers.size());
    function.removeArgAttrsAttr();
    function.setFunctionType(
        builder.getFunctionType(entry.getArgumentTypes(), status));

    function.walk([&](RankOp op) {
      IRRewriter(op).replaceOpWithNewOp<arith::IndexCastOp>(op, op.getType(),
                                                            rank);
    });
    function.walk([&](ExtentOp op) {
      builder.setInsertionPoint(op);
      IRRewriter(op).replaceOpWithNewOp<arith::IndexCastOp>(
          op, op.getType(), createExtent(op.getBound()));
    });
    function->removeAttr(kMaxBatchAttr);
  }

  Value createExtent(int64_t bound) {
    return LLVM::MulOp::create(
        builder, batch, createInteger(word, bound / getMaxBatch(function)));
  }

  Value createDescriptor(Value buffer, Value address) {
    RankedTensorType largest = getLargestType(buffer);
    Location loc = buffer.getLoc();
    MemRefDescriptor descriptor = MemRefDescriptor::fromStaticShape(
        builder, loc, types,
        MemRefType::get(largest.getShape(), largest.getElementType()), address);
    if (!varies(buffer))
      return descriptor;
    int64_t dim = getDynamicDim(cast<ShapedType>(buffer.getType()));
    descriptor.setSize(builder, loc, dim,
                       createExtent(largest.getDimSize(dim)));
    for (int64_t outer : llvm::seq(dim))
      descriptor.setStride(builder, loc, outer,
                           createExtent(countElements(
                               largest.getShape().drop_front(outer + 1))));
    return descriptor;
  }

  void convertCall(Operation *op, int32_t index, ValueRange operands) {
    builder.setLoc(op->getLoc());
    builder.setInsertionPoint(op);
    for (auto [slot, operand] : llvm::enumerate(operands)) {
      Value lowered = lowerOperand(operand);
      LLVM::StoreOp::create(builder, lowered, createSlot(operandArray, slot));
    }
    auto signature =
        LLVM::LLVMFunctionType::get(status, {pointer, status, pointer});
    Value result = LLVM::CallOp::create(builder, signature,
                                        ValueRange{run, context,
                                                   createInteger(status, index),
                                                   operandArray})
                       .getResult();
    Value succeeded = arith::CmpIOp::create(builder, arith::CmpIPredicate::eq,
                                            result, createInteger(status, 0));

    Block *block = op->getBlock();
    Block *rest = block->splitBlock(op);
    builder.setInsertionPointToEnd(block);
    cf::CondBranchOp::create(builder, succeeded, rest, ValueRange(),
                             failureExit, result);
    op->erase();
  }

  Value lowerOperand(Value operand) {
    Value lowered = createCast(types.convertType(operand.getType()), operand);
    auto type = dyn_cast<MemRefType>(operand.getType());
    if (!type)
      return lowered;
    return MemRefDescriptor(lowered).bufferPtr(builder, builder.getLoc(), types,
                                               type);
  }

  Value createCast(Type type, Value value) {
    return UnrealizedConversionCastOp::create(builder, type, value)
        .getResult(0);
  }

  Value createInteger(Type type, int64_t value) {
    return LLVM::ConstantOp::create(builder, type, value);
  }

  Value createSlot(Value array, int32_t index) {
    return LLVM::GEPOp::create(builder, pointer, word, array,
                               ArrayRef<LLVM::GEPArg>{index});
  }

  func::FuncOp function;
  const LLVMTypeConverter &types;
  ImplicitLocOpBuilder builder;
  Type pointer, word, status;
  Value run, context, batch, operandArray;
  Block *failureExit = nullptr;
};

struct ConvertSchedToLLVMPass
    : mlir::commfuse::impl::ConvertSchedToLLVMBase<ConvertSchedToLLVMPass> {
  void runOnOperation() override {
    DenseMap<Operation *, int32_t> indices;
    WalkResult walk = getOperation().walk([&](Operation *op) -> WalkResult {
      if (!isa<sched::ExecuteOp, sched::JoinOp>(op))
        return success();
      auto function = dyn_cast<func::FuncOp>(op->getParentOp());
      if (!function || function.isPrivate() ||
          llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>))
        return op->emitOpError(
            "must be on buffers, and directly in a public function");
      if (isa<sched::ExecuteOp>(op))
        indices.try_emplace(op, indices.size());
      return success();
    });
    if (walk.wasInterrupted() || failed(verifyOneModule(getOperation())))
      return signalPassFailure();
    DenseSet<StringRef> called;
    getOperation().walk(
        [&](func::CallOp call) { called.insert(call.getCallee()); });
    LLVMTypeConverter types(&getContext());
    size_t index = 0;
    for (auto function : getOperation().getOps<func::FuncOp>()) {
      if (function.isPrivate()) {
        function->setAttr(
            "llvm.linkage",
            LLVM::LinkageAttr::get(&getContext(), LLVM::Linkage::Internal));
        continue;
      }
      if (failed(verifyEntry(function, called)))
        return signalPassFailure();
      function.setName(getEntrySymbol(index++));
      EntryConverter(function, types).convert(indices);
    }
    auto schedules =
        llvm::to_vector(getOperation().getOps<sched::ScheduleOp>());
    for (auto [number, schedule] : llvm::enumerate(schedules)) {
      for (auto [place, alternative] :
           llvm::enumerate(schedule.getOps<sched::AlternativeOp>()))
        if (failed(convertAlternative(alternative,
                                      getAlternativeSymbol(number, place))))
          return signalPassFailure();
      schedule.erase();
    }
  }
};
} // namespace
