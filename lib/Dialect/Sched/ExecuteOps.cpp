//===- ExecuteOps.cpp - Running a schedule, and its bufferization ---------===//

#include "commfuse/Dialect/CommFuse/Buffers.h"
#include "commfuse/Dialect/Sched.h"

#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"

namespace mlir::commfuse::sched {

void ExecuteOp::build(OpBuilder &builder, OperationState &state,
                      ScheduleOp schedule, ValueRange inputs,
                      ValueRange outputs) {
  build(builder, state,
        llvm::filter_to_vector(outputs.getTypes(), llvm::IsaPred<TensorType>),
        schedule.getName(), inputs, outputs);
}

Value ExecuteOp::getToken() {
  ValueRange results = getResults();
  return !results.empty() && isa<TokenType>(results.back().getType())
             ? results.back()
             : Value();
}

ExecuteOp ExecuteOp::makeAsync(RewriterBase &rewriter) {
  OpBuilder::InsertionGuard guard(rewriter);
  rewriter.setInsertionPoint(*this);
  SmallVector<Type> types(getResultTypes());
  types.push_back(rewriter.getType<TokenType>());
  auto started = ExecuteOp::create(rewriter, getLoc(), types, getOperands(),
                                   getProperties());
  rewriter.replaceOp(*this, started.getResults().drop_back());
  return started;
}

LogicalResult ExecuteOp::verifySymbolUses(SymbolTableCollection &symbols) {
  // sched_execute_c1
  // The nearest symbol table could be an unknown op around this one.
  auto module = (*this)->getParentOfType<ModuleOp>();
  auto schedule =
      module ? symbols.lookupSymbolIn<ScheduleOp>(module, getScheduleAttr())
             : nullptr;
  if (!schedule || schedule.getNumArguments() != getNumOperands())
    return emitOpError() << "needs a schedule of " << getNumOperands()
                         << " arguments";
  // sched_execute_c2
  auto isOnMain = [](StepOpInterface step) {
    return WalkResult(success(step.getQueue() == Queue::Main));
  };
  if (getToken() && schedule.walk(isOnMain).wasInterrupted())
    return emitOpError("cannot start a schedule that uses several queues");
  return success();
}

/// Ranks must run schedules in one order, and table ops record bad input in it.
static void
addEffects(DestinationStyleOpInterface op, bool readsAll, bool writesAll,
           SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  effects.emplace_back(MemoryEffects::Write::get(), CollectiveOrder::get());
  for (OpOperand &operand : op->getOpOperands()) {
    if (!isa<MemRefType>(operand.get().getType()))
      continue;
    if (op.isDpsInput(&operand) || readsAll)
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
    if (op.isDpsInit(&operand) || writesAll)
      effects.emplace_back(MemoryEffects::Write::get(), &operand);
  }
}

void ExecuteOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addEffects(*this, getInPlace(), getInPlace(), effects);
}

void JoinOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addEffects(*this, /*readsAll=*/true, /*writesAll=*/false, effects);
}

LogicalResult JoinOp::verify() {
  // sched_join_c1
  return getStart() ? success() : emitOpError("needs the token of an execute");
}

namespace {
template <typename OpTy>
struct Bufferization : bufferization::DstBufferizableOpInterfaceExternalModel<
                           Bufferization<OpTy>, OpTy> {
  bool bufferizesToMemoryRead(Operation *op, OpOperand &operand,
                              const bufferization::AnalysisState &) const {
    auto execute = dyn_cast<ExecuteOp>(op);
    return !execute || execute.isDpsInput(&operand) || execute.getInPlace();
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const bufferization::BufferizationOptions &options,
                          bufferization::BufferizationState &state) const {
    auto buffers = getOperandBuffers(rewriter, op, options, state);
    if (failed(buffers))
      return failure();
    auto lowered = OpTy::create(
        rewriter, op->getLoc(),
        llvm::filter_to_vector(op->getResultTypes(), llvm::IsaPred<TokenType>),
        *buffers, cast<OpTy>(op).getProperties());
    SmallVector<Value> results(lowered.getOutputs());
    llvm::append_range(results, lowered.getResults());
    bufferization::replaceOpWithBufferizedValues(rewriter, op, results);
    return success();
  }
};
} // namespace

void registerBufferizationModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, SchedDialect *) {
    ExecuteOp::attachInterface<Bufferization<ExecuteOp>>(*context);
    JoinOp::attachInterface<Bufferization<JoinOp>>(*context);
  });
}

} // namespace mlir::commfuse::sched
