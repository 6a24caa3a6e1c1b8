//===- Activations.cpp - Short forms of GELU and SiLU ---------------------===//
//
// An epilogue is repeated for each accumulator. If it is a product whose
// factors are polynomials, 1 + erf, 1 + tanh and 1 / (1 + exp), nothing cancels
// their small relative errors into large ones. So each can be one or two
// instructions of the special function unit, and the result is rounded only
// once.
//
//===----------------------------------------------------------------------===//

#include "Patterns.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace mlir::commfuse;

/// log2(erfc(t)) / t for t >= 0, from the constant term up. Its erfc errs by
/// less than 2^-14 of itself plus 2^-25, and falls to 0.
static constexpr double kLogErfc[] = {-1.6270118951797485, -0.922784686088562,
                                      -0.14225013554096222, 0.0258342195302248,
                                      -0.0021943128667771816};

static Value skipCasts(Value value) {
  while (isa_and_present<arith::ExtFOp, arith::TruncFOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

static std::optional<double> matchNumber(Value value) {
  APFloat number(0.0);
  if (!matchPattern(skipCasts(value), m_ConstantFloat(&number)))
    return std::nullopt;
  return FloatAttr::getValueAsDouble(number);
}

/// The operand of f in `1 + f(...)`, or null.
template <typename Function>
static Value matchOnePlus(Value value) {
  auto sum = skipCasts(value).getDefiningOp<arith::AddFOp>();
  for (unsigned side : {0, 1})
    if (sum && matchNumber(sum->getOperand(side)) == 1.0)
      if (auto function = skipCasts(sum->getOperand(1 - side))
                              .template getDefiningOp<Function>())
        return function.getOperand();
  return nullptr;
}

namespace {
/// Each method gives null for what it does not know.
class ShortForm {
public:
  ShortForm(tile::ApplyOp op, tile::EpilogueOp epilogue)
      : b(op.getLoc(), op.getContext()) {
    b.setInsertionPointToEnd(&code);
    for (auto [argument, value] :
         llvm::zip_equal(epilogue.getBody()->getArguments(), op.getValues())) {
      Value wide = value;
      if (auto rounding = wide.getDefiningOp<LLVM::FPTruncOp>())
        wide = rounding.getArg();
      known[argument] = wide.getType().isF32()
                            ? wide
                            : LLVM::FPExtOp::create(b, b.getF32Type(), wide);
    }
  }

  Value emitProduct(Value value) {
    if (Value operand = matchOnePlus<math::ErfOp>(value))
      return emitOnePlusErf(operand);
    if (Value operand = matchOnePlus<math::TanhOp>(value))
      return multiply(number(2), emitLogistic(operand, -2));
    Operation *op = skipCasts(value).getDefiningOp();
    if (isa_and_present<arith::MulFOp>(op)) {
      Value left = emitProduct(op->getOperand(0));
      return multiply(left, emitProduct(op->getOperand(1)));
    }
    if (!isa_and_present<arith::DivFOp>(op))
      return emitPolynomial(value);
    Value dividend = emitProduct(op->getOperand(0));
    Value exponent = matchOnePlus<math::ExpOp>(op->getOperand(1));
    return multiply(dividend, exponent ? emitLogistic(exponent, 1)
                                       : emitReciprocal(op->getOperand(1)));
  }

  /// Detached, until it is known to be whole.
  Block code;
  ImplicitLocOpBuilder b;
  bool hasFunction = false;

private:
  Value number(double value) {
    return LLVM::ConstantOp::create(b, b.getF32FloatAttr(value));
  }
  template <typename OpTy>
  Value combine(Value x, Value y) {
    return x && y ? OpTy::create(b, x, y) : Value();
  }
  Value multiply(Value x, Value y) { return combine<LLVM::FMulOp>(x, y); }
  Value call(StringRef intrinsic, ValueRange operands) {
    return LLVM::CallIntrinsicOp::create(b, b.getF32Type(),
                                         b.getStringAttr(intrinsic), operands)
        .getResult(0);
  }

  Value emitReciprocal(Value divisor) {
    std::optional<double> constant = matchNumber(divisor);
    return constant && std::isnormal(static_cast<float>(1 / *constant))
               ? number(1 / *constant)
               : Value();
  }

  Value emitPolynomial(Value value) {
    value = skipCasts(value);
    if (Value done = known.lookup(value))
      return done;
    if (std::optional<double> constant = matchNumber(value))
      return number(*constant);
    auto emitBoth = [&]<typename OpTy>(Operation *op) {
      Value left = emitPolynomial(op->getOperand(0));
      return combine<OpTy>(left, emitPolynomial(op->getOperand(1)));
    };
    Value result =
        TypeSwitch<Operation *, Value>(value.getDefiningOp())
            .Case([&](arith::AddFOp op) {
              return emitBoth.operator()<LLVM::FAddOp>(op);
            })
            .Case([&](arith::SubFOp op) {
              return emitBoth.operator()<LLVM::FSubOp>(op);
            })
            .Case([&](arith::MulFOp op) {
              return emitBoth.operator()<LLVM::FMulOp>(op);
            })
            .Case([&](arith::DivFOp op) {
              Value dividend = emitPolynomial(op.getLhs());
              return multiply(dividend, emitReciprocal(op.getRhs()));
            })
            .Case([&](arith::NegFOp op) {
              Value operand = emitPolynomial(op.getOperand());
              return operand ? LLVM::FNegOp::create(b, operand) : Value();
            })
            .Default(Value());
    return known[value] = result;
  }

  /// 1 / (1 + exp(factor * value)). What flushes to zero is below 2^-126 of 1.
  Value emitLogistic(Value value, double factor) {
    Value operand = emitPolynomial(value);
    if (!operand)
      return nullptr;
    hasFunction = true;
    Value power = call("llvm.nvvm.ex2.approx.ftz",
                       multiply(operand, number(factor * std::numbers::log2e)));
    return call("llvm.nvvm.rcp.approx.ftz.f",
                Value(LLVM::FAddOp::create(b, power, number(1))));
  }

  Value emitOnePlusErf(Value value) {
    // GELU's factor goes into the coefficients.
    double scale = 1;
    if (Operation *op = skipCasts(value).getDefiningOp();
        isa_and_present<arith::MulFOp, arith::DivFOp>(op)) {
      if (double constant = matchNumber(op->getOperand(1)).value_or(0);
          constant >= 0.25 && constant <= 4) {
        scale = isa<arith::MulFOp>(op) ? constant : 1 / constant;
        value = op->getOperand(0);
      }
    }
    Value x = emitPolynomial(value);
    if (!x)
      return nullptr;
    hasFunction = true;
    Value size = call("llvm.fabs", x), sum;
    for (int degree = std::size(kLogErfc); degree > 0; --degree) {
      Value coefficient =
          number(kLogErfc[degree - 1] * std::pow(scale, degree));
      sum = sum ? call("llvm.fma", {sum, size, coefficient}) : coefficient;
    }
    Value erfc = call("llvm.nvvm.ex2.approx.ftz", multiply(sum, size));
    Value isNegative =
        LLVM::FCmpOp::create(b, LLVM::FCmpPredicate::olt, x, number(0));
    return LLVM::SelectOp::create(b, isNegative, erfc,
                                  LLVM::FSubOp::create(b, number(2), erfc));
  }

  DenseMap<Value, Value> known;
};
} // namespace

LogicalResult kernel::lowerActivation(tile::ApplyOp op,
                                      tile::EpilogueOp epilogue) {
  if (op.getType().isF32())
    return failure();
  ShortForm form(op, epilogue);
  Value product =
      form.emitProduct(epilogue.getBody()->getTerminator()->getOperand(0));
  if (!product || !form.hasFunction)
    return failure();
  Value result = LLVM::FPTruncOp::create(form.b, op.getType(), product);
  op->getBlock()->getOperations().splice(op->getIterator(),
                                         form.code.getOperations());
  IRRewriter(op.getContext()).replaceOp(op, result);
  return success();
}
