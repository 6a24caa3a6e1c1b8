//===- Error.h - How the runtime reports failure ----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_ERROR_H
#define COMMFUSE_RUNTIME_CORE_ERROR_H

#include <sstream>
#include <stdexcept>
#include <string>

namespace commfuse::runtime {

/// A failure with a message for the user. Caught at the C ABI.
class Error : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts &...parts) {
  throw Error(concat(parts...));
}

template <typename... Parts>
void require(bool condition, const Parts &...parts) {
  if (!condition)
    fail(parts...);
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_ERROR_H
