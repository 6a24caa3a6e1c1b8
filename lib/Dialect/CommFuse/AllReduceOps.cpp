//===- AllReduceOps.cpp - All-reduces and their algorithms ----------------===//

#include "Verifiers.h"

#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace mlir::commfuse;

Attribute AlgorithmsAttr::parse(AsmParser &parser, Type) {
  SMLoc start = parser.getCurrentLocation();
  SmallVector<Algorithm> choices;
  SmallVector<int64_t> limits;
  auto parseChoice = [&]() -> ParseResult {
    if (limits.size() != choices.size())
      return parser.emitError(start)
             << "only the last algorithm may lack a limit";
    FailureOr<Algorithm> choice = FieldParser<Algorithm>::parse(parser);
    if (failed(choice))
      return failure();
    choices.push_back(*choice);
    if (failed(parser.parseOptionalKeyword("up_to")))
      return success();
    return parser.parseInteger(limits.emplace_back());
  };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseChoice))
    return {};
  return parser.getChecked<AlgorithmsAttr>(start, parser.getContext(),
                                           ArrayRef(choices), ArrayRef(limits));
}

void AlgorithmsAttr::print(AsmPrinter &printer) const {
  printer << '<';
  llvm::interleaveComma(llvm::seq(getChoices().size()), printer,
                        [&](size_t index) {
                          printer << stringifyAlgorithm(getChoices()[index]);
                          if (index < getLimits().size())
                            printer << " up_to " << getLimits()[index];
                        });
  printer << '>';
}

LogicalResult
AlgorithmsAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                       ArrayRef<Algorithm> choices, ArrayRef<int64_t> limits) {
  // algorithms_c1
  if (choices.empty() || limits.size() > choices.size() ||
      limits.size() + 1 < choices.size() || !llvm::is_sorted(limits) ||
      (!limits.empty() && limits.front() < 1))
    return emitError() << "there must be an algorithm, and the limits must "
                          "rise from above 0";
  return success();
}

Algorithm AlgorithmsAttr::select(int64_t bytes) const {
  size_t index = llvm::lower_bound(getLimits(), bytes) - getLimits().begin();
  return getChoices()[std::min(index, getChoices().size() - 1)];
}

std::string mlir::commfuse::explainUnsuitable(Algorithm algorithm,
                                              Reduction reduction, Type element,
                                              int64_t members) {
  // all_reduce_c2
  if (algorithm == Algorithm::Multimem &&
      (reduction != Reduction::Sum || !isMultiplied(element)))
    return "multimem takes only sums of f32, bf16 or f16";
  // all_reduce_c3
  int64_t most =
      algorithm == Algorithm::Push ? kMostPushMembers : abi::kMaxChannelMembers;
  if (algorithm != Algorithm::Library && members > most)
    return (stringifyAlgorithm(algorithm) + " takes groups of up to " +
            Twine(most) + " ranks")
        .str();
  return "";
}

int64_t mlir::commfuse::getReducedBytes(ValueRange tensors) {
  return llvm::sum_of(llvm::map_range(
      tensors, [](Value tensor) { return getSizeInBytes(tensor); }));
}

static LogicalResult verifyAllReduce(AllReduceOpInterface op) {
  Type element = getElementTypeOrSelf(op.getReduced().front());
  auto collective = cast<CollectiveOpInterface>(*op);
  // all_reduce_c1
  if (failed(verifyGroups(collective)) ||
      failed(verifyReduction(op, op.getReduction(), element)))
    return failure();
  AlgorithmsAttr algorithms = op.getAlgorithmsAttr();
  if (!algorithms)
    return success();
  for (Algorithm algorithm : algorithms.getChoices())
    if (std::string why =
            explainUnsuitable(algorithm, op.getReduction(), element,
                              collective.getGroups().getSize());
        !why.empty())
      return op.emitOpError() << "cannot run so: " << why;
  // all_reduce_c4
  if (algorithms.getLimits().size() == algorithms.getChoices().size())
    return op.emitOpError("needs a last algorithm without a limit");
  return success();
}

LogicalResult AllReduceOp::verify() { return verifyAllReduce(*this); }

LogicalResult AllReduceManyOp::verify() {
  // all_reduce_many_c1
  auto isAlike = [&](Value input) {
    Value first = getInputs().front();
    return getElementTypeOrSelf(input) == getElementTypeOrSelf(first) &&
           varies(input) == varies(first) &&
           !llvm::is_contained(cast<ShapedType>(input.getType()).getShape(), 0);
  };
  if (getInputs().empty() || getInputs().size() > kMostInputs ||
      !llvm::all_of(getInputs(), isAlike))
    return emitOpError() << "needs 1 to " << kMostInputs
                         << " inputs of one element type, "
                         << "none empty, and all or none dynamic";
  // all_reduce_many_c2
  return verifyAllReduce(*this);
}

LogicalResult AllReduceManyOp::canonicalize(AllReduceManyOp op,
                                            PatternRewriter &rewriter) {
  if (op.getGroups().getSize() > 1)
    return failure();
  rewriter.replaceOp(op, op.getInputs());
  return success();
}

bool AllReduceNormOp::takesShape(ArrayRef<int64_t> shape) {
  // A block holds a row in its registers, as whole 16-byte vectors.
  return !shape.empty() && !llvm::is_contained(shape, 0) && shape.back() > 0 &&
         shape.back() % 8 == 0 && shape.back() <= 16384;
}

bool AllReduceNormOp::takesElements(Type type, Type input) {
  Type element = getElementTypeOrSelf(type);
  return element.isF32() || element == getElementTypeOrSelf(input);
}

LogicalResult AllReduceNormOp::verify() {
  RankedTensorType type = getInput().getType();
  // all_reduce_norm_c1
  if (!takesShape(type.getShape()))
    return emitOpError() << "needs rows of 8 to 16384 elements, in eights, not "
                         << type;
  // all_reduce_norm_c2
  if (RankedTensorType weight = getWeight().getType();
      weight.getShape() != type.getShape().take_back() ||
      !takesElements(weight, type))
    return emitOpError() << "needs a weight of "
                         << type.clone(type.getShape().take_back())
                         << ", or the same in f32";
  // all_reduce_norm_c4
  if (RankedTensorType residual = getResidual().getType();
      residual.getShape() != type.getShape() || !takesElements(residual, type))
    return emitOpError() << "needs a residual of " << type
                         << ", or the same in f32";
  // all_reduce_norm_c3
  return verifyAllReduce(*this);
}
