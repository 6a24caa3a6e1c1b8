//===- GemmOps.cpp - The plain and the fused GEMMs ------------------------===//

#include "Verifiers.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::commfuse;

/// A batch of weights counts as one of them.
static RankedTensorType getMatrixType(Operation *op, const Weight &weight) {
  auto type = cast<RankedTensorType>(weight.matrix.getType());
  return isa<BatchGemmOp>(op) ? type.clone(type.getShape().drop_front()) : type;
}

static ProductAttr describeProduct(RankedTensorType lhs, const Weight &weight,
                                   Type resultElementType) {
  auto matrix = cast<RankedTensorType>(weight.matrix.getType());
  return ProductAttr::get(
      lhs.getDimSize(0),
      matrix.getShape().take_back(2)[weight.transposed ? 0 : 1],
      lhs.getDimSize(1), lhs.getElementType(), resultElementType,
      weight.transposed, static_cast<bool>(weight.bias));
}

static RankedTensorType getResultType(ProductAttr product) {
  return RankedTensorType::get({product.getM(), product.getN()},
                               product.getResultType());
}

static bool isEmpty(Value tensor) {
  return llvm::is_contained(cast<ShapedType>(tensor.getType()).getShape(), 0);
}

/// Returns the type of the product whose elements are those of `result`.
static FailureOr<RankedTensorType> verifyProduct(Operation *op,
                                                 RankedTensorType lhs,
                                                 const Weight &weight,
                                                 Value result, TileAttr tile) {
  RankedTensorType matrix = getMatrixType(op, weight);
  // gemm_c1
  if (lhs.getRank() != 2 || matrix.getRank() != 2 ||
      lhs.getDimSize(1) != matrix.getDimSize(weight.transposed ? 1 : 0))
    return op->emitOpError()
           << "cannot multiply " << lhs << " by "
           << (weight.transposed ? "the transpose of " : "") << matrix;
  if (!matrix.hasStaticShape())
    return op->emitOpError()
           << "needs a weight with static sizes, not " << matrix;
  // gemm_c2
  Type input = lhs.getElementType();
  if (matrix.getElementType() != input)
    return op->emitOpError() << "needs operands of one type, not " << input
                             << " and " << matrix.getElementType();
  // gemm_c3
  Type element = getElementTypeOrSelf(result);
  if (element != input && !element.isF32())
    return op->emitOpError() << "gives 'f32' or its operands' type " << input
                             << ", not " << element;
  ProductAttr product = describeProduct(lhs, weight, element);
  // gemm_c4
  auto biasType = RankedTensorType::get({product.getN()}, element);
  if (weight.bias && weight.bias.getType() != biasType)
    return op->emitOpError() << "needs a bias of " << biasType << ", not "
                             << weight.bias.getType();
  // gemm_c5
  if (tile && input.isF32())
    return op->emitOpError() << "has a tile, but generated kernels take only "
                                "bf16 and f16 operands";
  return getResultType(product);
}

//===----------------------------------------------------------------------===//
// GemmOp
//===----------------------------------------------------------------------===//

void GemmOp::build(OpBuilder &builder, OperationState &state, Value lhs,
                   const Weight &weight, Type resultElementType) {
  ProductAttr product = describeProduct(cast<RankedTensorType>(lhs.getType()),
                                        weight, resultElementType);
  build(builder, state, getResultType(product), lhs, weight.matrix,
        weight.transposed, weight.bias, TileAttr());
}

ProductAttr GemmOp::getProduct() {
  return describeProduct(getLargestType(getLhs()), getWeightInfo(),
                         getType().getElementType());
}

LogicalResult GemmOp::verify() {
  return verifyResult(*this, getResult(),
                      verifyProduct(*this, getLhs().getType(), getWeightInfo(),
                                    getResult(), getTileAttr()));
}

//===----------------------------------------------------------------------===//
// BatchGemmOp
//===----------------------------------------------------------------------===//

ProductAttr BatchGemmOp::getProduct() {
  RankedTensorType lhs = getLargestType(getLhs());
  return describeProduct(
      lhs.clone({lhs.getDimSize(0) * lhs.getDimSize(1), lhs.getDimSize(2)}),
      {getWeight(), getTransposed()}, getType().getElementType());
}

LogicalResult BatchGemmOp::verify() {
  RankedTensorType lhs = getLhs().getType(), weight = getWeight().getType();
  // batch_gemm_c1
  if (lhs.getRank() != 3 || weight.getRank() != 3 ||
      lhs.getDimSize(0) != weight.getDimSize(0) || isEmpty(getLhs()) ||
      isEmpty(getWeight()))
    return emitOpError("needs two equally long batches of matrices, and no "
                       "size of 0");
  // batch_gemm_c2
  FailureOr<RankedTensorType> matrix =
      verifyProduct(*this, lhs.clone(lhs.getShape().drop_front()),
                    {getWeight(), getTransposed()}, getResult(), TileAttr());
  if (failed(matrix))
    return failure();
  return verifyResult(*this, getResult(),
                      matrix->clone({lhs.getDimSize(0), matrix->getDimSize(0),
                                     matrix->getDimSize(1)}));
}

//===----------------------------------------------------------------------===//
// AllGatherGemmOp
//===----------------------------------------------------------------------===//

void AllGatherGemmOp::build(OpBuilder &builder, OperationState &state,
                            TypeRange resultTypes, Value input,
                            ArrayRef<Weight> weights, GroupsAttr groups,
                            TileAttr tile, SchedulesAttr schedules) {
  SmallVector<Value> matrices, biases;
  SmallVector<bool> transposed, biased;
  for (const Weight &weight : weights) {
    matrices.push_back(weight.matrix);
    transposed.push_back(weight.transposed);
    biased.push_back(static_cast<bool>(weight.bias));
    if (weight.bias)
      biases.push_back(weight.bias);
  }
  build(builder, state, resultTypes, input, matrices, biases, transposed,
        biased, groups, tile, schedules);
}

SmallVector<Weight> AllGatherGemmOp::getWeightInfos() {
  SmallVector<Weight> weights;
  auto nextBias = getBiases().begin();
  for (auto [matrix, transposed, biased] :
       llvm::zip_equal(getWeights(), getTransposed(), getBiased()))
    weights.push_back({matrix, transposed, biased ? *nextBias++ : Value()});
  return weights;
}

SmallVector<ProductAttr> AllGatherGemmOp::getProducts() {
  RankedTensorType shard = getLargestType(getInput());
  auto gathered =
      withDimSize(shard, 0, shard.getDimSize(0) * getGroups().getSize());
  SmallVector<ProductAttr> products;
  for (auto [weight, result] : llvm::zip(getWeightInfos(), getOutputs()))
    products.push_back(
        describeProduct(gathered, weight, getElementTypeOrSelf(result)));
  return products;
}

RankedTensorType AllGatherGemmOp::getGatheredType() {
  RankedTensorType shard = getInput().getType();
  return withDimSize(shard, 0,
                     multiplySizes(shard.getDimSize(0), getGroups().getSize()));
}

Value AllGatherGemmOp::getGathered() {
  return getNumResults() > getWeights().size() ? getOutputs().back() : Value();
}

LogicalResult AllGatherGemmOp::verify() {
  size_t weights = getWeights().size();
  // all_gather_gemm_c1
  if (weights == 0 || getNumResults() < weights ||
      getNumResults() > weights + 1)
    return emitOpError() << "needs a weight, a result for each and at most "
                         << "one more, but has " << weights << " weights and "
                         << getNumResults() << " results";
  if (getTransposed().size() != weights || getBiased().size() != weights ||
      static_cast<size_t>(llvm::count(getBiased(), true)) != getBiases().size())
    return emitOpError() << "has 'transposed' or 'biased' flags that do not "
                            "match its operands";
  if (failed(verifyGroups(*this)) || failed(verifySchedules(*this)))
    return failure();
  auto gathered = verifyConcat(*this, getInput().getType(), 0);
  if (failed(gathered))
    return failure();
  // all_gather_gemm_c2
  for (auto [weight, result] : llvm::zip(getWeightInfos(), getOutputs()))
    if (failed(verifyResult(
            *this, result,
            verifyProduct(*this, *gathered, weight, result, getTileAttr()))))
      return failure();
  // all_gather_gemm_c3
  return getGathered() ? verifyResult(*this, getGathered(), gathered)
                       : success();
}

void AllGatherGemmOp::unfuse(RewriterBase &rewriter) {
  rewriter.setInsertionPoint(*this);
  Value gathered = AllGatherOp::create(rewriter, getLoc(), getGatheredType(),
                                       getInput(), 0, getGroups());
  SmallVector<Value> results;
  for (auto [weight, result] : llvm::zip(getWeightInfos(), getOutputs()))
    results.push_back(GemmOp::create(rewriter, getLoc(), gathered, weight,
                                     getElementTypeOrSelf(result)));
  if (getGathered())
    results.push_back(gathered);
  rewriter.replaceOp(*this, results);
}

LogicalResult AllGatherGemmOp::canonicalize(AllGatherGemmOp op,
                                            PatternRewriter &rewriter) {
  if (op.getGroups().getSize() == 1 ||
      llvm::any_of(op->getOperands(), isEmpty)) {
    op.unfuse(rewriter);
    return success();
  }
  if (!op.getGathered() || !op.getGathered().use_empty())
    return failure();
  ValueRange products = ValueRange(op.getOutputs()).drop_back();
  auto lean = AllGatherGemmOp::create(rewriter, op.getLoc(),
                                      TypeRange(products), op.getInput(),
                                      op.getWeightInfos(), op.getGroups(),
                                      op.getTileAttr(), op.getSchedulesAttr());
  rewriter.replaceAllUsesWith(products, lean.getOutputs());
  rewriter.eraseOp(op);
  return success();
}

//===----------------------------------------------------------------------===//
// GemmReduceScatterOp
//===----------------------------------------------------------------------===//

SmallVector<GemmReduceScatterOp::Term> GemmReduceScatterOp::getTerms() {
  SmallVector<Term> terms = {
      {getLhs(), {getWeight(), getTransposed(), getBias()}}};
  OperandRange rest = getRest();
  for (size_t i = rest.size() % 2; i < rest.size(); i += 2)
    terms.push_back({rest[i], {rest[i + 1], getTransposed()}});
  return terms;
}

SmallVector<ProductAttr> GemmReduceScatterOp::getProducts() {
  return llvm::map_to_vector(getTerms(), [&](const Term &term) {
    return describeProduct(getLargestType(term.lhs), term.weight,
                           getType().getElementType());
  });
}

LogicalResult GemmReduceScatterOp::verify() {
  if (failed(verifyGroups(*this)) || failed(verifySchedules(*this)))
    return failure();
  SmallVector<Term> terms = getTerms();
  // gemm_reduce_scatter_c3
  if (terms.size() > kMaxTerms)
    return emitOpError() << "sums at most " << kMaxTerms << " products, not "
                         << terms.size();
  RankedTensorType sum;
  for (auto [lhs, weight] : terms) {
    // gemm_reduce_scatter_c2
    auto product = verifyProduct(*this, cast<RankedTensorType>(lhs.getType()),
                                 weight, getResult(), getTileAttr());
    if (failed(product))
      return failure();
    // gemm_reduce_scatter_c3
    if (sum && *product != sum)
      return emitOpError() << "cannot add products of " << sum << " and "
                           << *product;
    if (getElementTypeOrSelf(lhs) != getElementTypeOrSelf(getLhs()))
      return emitOpError() << "needs operands of one type, not "
                           << getElementTypeOrSelf(getLhs()) << " and "
                           << getElementTypeOrSelf(lhs);
    sum = *product;
  }
  // gemm_reduce_scatter_c1
  return verifyResult(*this, getResult(), verifySplit(*this, sum, 0));
}

void GemmReduceScatterOp::unfuse(RewriterBase &rewriter) {
  rewriter.setInsertionPoint(*this);
  Value sum;
  for (auto [lhs, weight] : getTerms()) {
    Value product = GemmOp::create(rewriter, getLoc(), lhs, weight,
                                   getType().getElementType());
    sum = sum ? linalg::AddOp::create(rewriter, getLoc(), {sum, product}, sum)
                    .getResult(0)
              : product;
  }
  rewriter.replaceOpWithNewOp<ReduceScatterOp>(*this, getType(), getReduction(),
                                               sum, 0, getGroups());
}

LogicalResult GemmReduceScatterOp::canonicalize(GemmReduceScatterOp op,
                                                PatternRewriter &rewriter) {
  if (op.getGroups().getSize() > 1 && llvm::none_of(op->getOperands(), isEmpty))
    return failure();
  op.unfuse(rewriter);
  return success();
}
