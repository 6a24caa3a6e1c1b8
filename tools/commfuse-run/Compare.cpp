//===- Compare.cpp - Compare results with the reference's -----------------===//

#include "Compare.h"

#include "Children.h"

#include <cmath>
#include <iomanip>

namespace commfuse::run {
namespace {

/// Whether MLIR text names `type`, alone or after a shape, outside comments.
bool mentionsType(std::string_view source, std::string_view type) {
  auto continuesName = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) ||
           std::strchr("_%@#$", c);
  };
  for (size_t at = source.find(type); at != source.npos;
       at = source.find(type, at + 1)) {
    std::string_view before = source.substr(0, at);
    std::string_view line = before.substr(before.rfind('\n') + 1);
    std::string_view after = source.substr(at + type.size());
    bool afterShape =
        line.size() >= 2 && line.back() == 'x' &&
        std::isdigit(static_cast<unsigned char>(line[line.size() - 2]));
    bool starts = line.empty() || afterShape || !continuesName(line.back());
    bool ends = after.empty() || !continuesName(after.front());
    if (starts && ends && line.find("//") == line.npos)
      return true;
  }
  return false;
}

/// The 16-bit types get four units in the last place: a different order of
/// summation can flip each rounding on the way. The wide types' error comes
/// from the sums themselves, and grows with their length.
double chooseTolerance(std::string_view source) {
  if (mentionsType(source, "bf16"))
    return 0x1p-5;
  if (mentionsType(source, "f16"))
    return 0x1p-8;
  return mentionsType(source, "f32") ? 1e-4 : 1e-12;
}

template <typename T>
auto toNumber(T value) {
  if constexpr (std::is_integral_v<T>)
    return static_cast<int64_t>(value);
  else if constexpr (sizeof(T) == 2)
    return static_cast<double>(static_cast<float>(value));
  else
    return static_cast<double>(value);
}

template <typename T>
double findRootMeanSquare(std::span<const T> values) {
  long double sum = 0;
  for (T value : values)
    if (long double number = toNumber(value); std::isfinite(number))
      sum += number * number;
  return std::sqrt(sum / std::max<size_t>(values.size(), 1));
}

double findError(int64_t actual, int64_t expected, double) {
  return actual == expected ? 0 : INFINITY;
}

double findError(double actual, double expected, double scale) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected)))
    return 0;
  if (!std::isfinite(actual) || !std::isfinite(expected))
    return INFINITY;
  return std::abs(actual - expected) / (std::abs(expected) + scale);
}

std::string describeIndex(size_t flat, const std::vector<int64_t> &shape) {
  std::string text;
  for (size_t dimension = shape.size(); dimension-- > 0;) {
    text = concat(flat % shape[dimension], text.empty() ? "" : ", ", text);
    flat /= shape[dimension];
  }
  return "[" + text + "]";
}

/// Copies them to `space` if they are not aligned.
template <typename T>
std::span<const T> elementsOf(const TensorView &tensor, std::vector<T> &space) {
  size_t count = tensor.bytes.size() / sizeof(T);
  if (reinterpret_cast<uintptr_t>(tensor.bytes.data()) % alignof(T) == 0)
    return {reinterpret_cast<const T *>(tensor.bytes.data()), count};
  space.resize(count);
  std::ranges::copy(tensor.bytes,
                    std::as_writable_bytes(std::span(space)).begin());
  return space;
}

template <typename T>
void compareTensor(const std::string &key, const TensorView &actualTensor,
                   const TensorView &expectedTensor, Comparison &comparison) {
  std::vector<T> spaces[2];
  std::span<const T> actual = elementsOf(actualTensor, spaces[0]),
                     expected = elementsOf(expectedTensor, spaces[1]);
  double scale = findRootMeanSquare(expected);
  size_t mismatches = 0, first = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    double error = findError(toNumber(actual[i]), toNumber(expected[i]), scale);
    comparison.worstError = std::max(comparison.worstError, error);
    if (error > comparison.tolerance && mismatches++ == 0)
      first = i;
  }
  if (mismatches != 0)
    fail("check failed: ", key, describeIndex(first, actualTensor.type.shape),
         " is ", std::setprecision(std::is_same_v<T, double> ? 17 : 8),
         toNumber(actual[first]), ", but the reference has ",
         toNumber(expected[first]), "; mismatches in this tensor: ", mismatches,
         " of ", actual.size());
}

} // namespace

Comparison compare(const TensorMap &actual, const TensorMap &expected,
                   std::string_view source) {
  Comparison comparison{chooseTolerance(source)};
  for (const auto &named : actual) {
    checkInterrupted();
    auto found = expected.find(named.first);
    if (found == expected.end() || found->second.type != named.second.type)
      fail("check failed: the reference has no ", named.first, " of type ",
           named.second.type.str());
    withElementType(named.second.type.element, [&]<typename T>(T) {
      compareTensor<T>(named.first, named.second, found->second, comparison);
    });
  }
  return comparison;
}

} // namespace commfuse::run
