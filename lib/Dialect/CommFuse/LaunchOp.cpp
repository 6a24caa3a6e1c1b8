//===- LaunchOp.cpp - The lowered form and its bufferization --------------===//

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Bufferization/IR/DstBufferizableOpInterfaceImpl.h"

using namespace mlir;
using namespace mlir::commfuse;

void LaunchOp::build(OpBuilder &builder, OperationState &state, LaunchKind kind,
                     ValueRange inputs, ValueRange outputs) {
  state.addTypes(
      llvm::filter_to_vector(outputs.getTypes(), llvm::IsaPred<TensorType>));
  state.addOperands(inputs);
  state.addOperands(outputs);
  auto &properties = state.getOrAddProperties<Properties>();
  properties.kind = LaunchKindAttr::get(builder.getContext(), kind);
  properties.operandSegmentSizes = {static_cast<int32_t>(inputs.size()),
                                    static_cast<int32_t>(outputs.size())};
  if (llvm::any_of(outputs, varies))
    properties.varies = builder.getUnitAttr();
}

LogicalResult LaunchOp::verify() {
  using enum LaunchKind;
  // launch_c1
  bool communicates =
      isTableOp() ? getKind() == AllToAllV
                  : !llvm::is_contained({Gemm, Copy, Kernel, Wait}, getKind());
  if (communicates != getGroups().has_value())
    return emitOpError(communicates ? "needs" : "cannot have") << " groups";
  // launch_c2
  bool multiplies =
      llvm::is_contained({Gemm, AllGatherGemm, GemmReduceScatter}, getKind());
  if (multiplies == getProductList().empty())
    return emitOpError(multiplies ? "needs" : "cannot have") << " products";
  // launch_c3
  if (isTableOp() && !(getTables() && (communicates || getShards())))
    return emitOpError("needs tables, and groups or shards");
  if (!isTableOp() && (communicates || getKind() == Copy) && !getChunk())
    return emitOpError("needs a chunk");
  // launch_c4
  if (getKind() == AllReduce &&
      !(getParts() && getAlgorithms() && getReduction()))
    return emitOpError("needs parts, algorithms and a reduction");
  return success();
}

SmallVector<ProductAttr> LaunchOp::getProductList() {
  if (!getProducts())
    return {};
  return llvm::to_vector(getProducts()->getAsRange<ProductAttr>());
}

bool LaunchOp::returnsGathered() {
  return getKind() == LaunchKind::AllGatherGemm &&
         getOutputs().size() > getProductList().size();
}

void LaunchOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  // Table ops also record bad input, in order.
  if (getGroups() || getToken() || isTableOp())
    effects.emplace_back(MemoryEffects::Write::get(), CollectiveOrder::get());
  for (OpOperand &operand : getOperation()->getOpOperands()) {
    if (!isa<MemRefType>(operand.get().getType()))
      continue;
    if (isDpsInput(&operand) || getKind() == LaunchKind::EmbeddingUpdate)
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
    // A kernel's parameters are all inputs, whatever it does with them.
    if (isDpsInit(&operand) || getKind() == LaunchKind::Kernel)
      effects.emplace_back(MemoryEffects::Write::get(), &operand);
  }
}

namespace {
struct LaunchBufferization
    : bufferization::DstBufferizableOpInterfaceExternalModel<
          LaunchBufferization, LaunchOp> {
  bool bufferizesToMemoryRead(Operation *op, OpOperand &operand,
                              const bufferization::AnalysisState &) const {
    auto launch = cast<LaunchOp>(op);
    return launch.isDpsInput(&operand) ||
           launch.getKind() == LaunchKind::Wait ||
           launch.getKind() == LaunchKind::EmbeddingUpdate;
  }

  LogicalResult bufferize(Operation *op, RewriterBase &rewriter,
                          const bufferization::BufferizationOptions &options,
                          bufferization::BufferizationState &state) const {
    SmallVector<Value> buffers;
    for (Value tensor : op->getOperands()) {
      FailureOr<Value> buffer = getBuffer(rewriter, tensor, options, state);
      if (failed(buffer))
        return failure();
      buffers.push_back(*buffer);
    }
    auto lowered =
        LaunchOp::create(rewriter, op->getLoc(), TypeRange(), buffers,
                         cast<LaunchOp>(op).getProperties());
    bufferization::replaceOpWithBufferizedValues(rewriter, op,
                                                 lowered.getOutputs());
    return success();
  }
};
} // namespace

void mlir::commfuse::registerBufferizationModels(DialectRegistry &registry) {
  registry.addExtension(+[](MLIRContext *context, CommFuseDialect *) {
    LaunchOp::attachInterface<LaunchBufferization>(*context);
  });
}
