//===- FloatArithmetic.cpp - Arithmetic on f16, bf16, f32 and f64 ---------===//
//
// The .approx instructions return the correctly rounded result or a neighbour
// of it, which is within the error that the manual allows them.
//
//===----------------------------------------------------------------------===//

#include "sim/isa/Decoder.h"
#include "sim/isa/Floats.h"

#include <cfenv>
#include <cmath>

namespace commfuse::runtime::sim {

/// Runs `action` in the host's matching rounding mode.
static Action withRounding(Rounding rounding, Action action) {
  static constexpr int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD,
                                  FE_UPWARD};
  if (rounding == Rounding::Nearest)
    return action;
  return [mode = modes[int(rounding)],
          action = std::move(action)](Warp &warp, LaneMask lanes) {
    std::fesetround(mode);
    action(warp, lanes);
    std::fesetround(FE_TONEAREST);
  };
}

/// `fn` takes `Count` floats or doubles. Halves are computed as doubles.
template <size_t Count, typename Fn>
static Action floatOperation(Decoder &decoder, Type type, Fn fn) {
  Clamps clamps = Clamps::take(decoder);
  if (type == kF32 && !clamps.any())
    return decoder.computeUniform<Count>(
        [=](auto... raw) { return bitsOf(float(fn(asFloat(raw)...))); }, type);

  Type element = type.element();
  auto scalar = [=](auto... raw) {
    auto input = [&](uint64_t bits) {
      return Clamps{clamps.flush}.apply(decodeFloat(bits, element), element);
    };
    double value =
        element == kF32 ? fn(float(input(raw))...) : fn(input(raw)...);
    return encodeFloat(clamps.apply(value, element), element);
  };
  return decoder.computeUniform<Count>(
      [=](auto... raw) {
        return type.count == 1 ? scalar(raw...)
                               : scalar(raw...) | scalar(raw >> 16 ...) << 16;
      },
      type);
}

template <size_t Count, typename Fn>
static Action rounded(Decoder &decoder, Type type, Fn fn) {
  Rounding rounding = takeRounding(decoder);
  decoder.require(rounding == Rounding::Nearest || type.bits > 16);
  return withRounding(rounding, floatOperation<Count>(decoder, type, fn));
}

static Action decodeFunction(Decoder &decoder, Type type) {
  static const std::map<std::string_view, double (*)(double)> functions = {
      {"rcp", [](double a) { return 1 / a; }},
      {"sqrt", [](double a) { return std::sqrt(a); }},
      {"rsqrt", [](double a) { return 1 / std::sqrt(a); }},
      {"ex2", [](double a) { return std::exp2(a); }},
      {"lg2", [](double a) { return std::log2(a); }},
      {"sin", [](double a) { return std::sin(a); }},
      {"cos", [](double a) { return std::cos(a); }},
      {"tanh", [](double a) { return std::tanh(a); }},
      {"abs", [](double a) { return std::abs(a); }},
      {"neg", [](double a) { return -a; }}};
  auto found = functions.find(decoder.base());
  decoder.require(found != functions.end());
  decoder.take("approx");
  return rounded<1>(decoder, type, found->second);
}

Action decodeFloatArithmetic(Decoder &decoder, Type type) {
  std::string_view base = decoder.base();
  if (base == "add")
    return rounded<2>(decoder, type, std::plus());
  if (base == "sub")
    return rounded<2>(decoder, type, std::minus());
  if (base == "mul")
    return rounded<2>(decoder, type, std::multiplies());
  if (base == "fma" || base == "mad")
    return rounded<3>(decoder, type,
                      [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  if (base == "div") {
    decoder.takeAny({"approx", "full"});
    return rounded<2>(decoder, type, std::divides());
  }
  if (base == "copysign")
    return floatOperation<2>(
        decoder, type, [](auto a, auto b) { return std::copysign(b, a); });
  if (base == "min" || base == "max")
    return floatOperation<2>(decoder, type,
                             [sign = base == "min" ? 1 : -1,
                              nan = decoder.take("NaN")](double a, double b) {
                               return sign * minimumOf(sign * a, sign * b, nan);
                             });
  return decodeFunction(decoder, type);
}

} // namespace commfuse::runtime::sim
