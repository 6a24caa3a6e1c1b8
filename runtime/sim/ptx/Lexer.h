//===- Lexer.h - PTX text as tokens -----------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_PTX_LEXER_H
#define COMMFUSE_RUNTIME_SIM_PTX_LEXER_H

#include "core/Error.h"

#include <string_view>

namespace commfuse::runtime::sim {

class Lexer {
public:
  explicit Lexer(std::string_view text) : rest(text) { next(); }

  /// Empty at the end of the text.
  std::string_view peek() const { return token; }
  unsigned line() const { return tokenLine; }

  std::string_view take();
  bool accept(std::string_view expected);
  void expect(std::string_view expected);
  void skipLine();

  [[noreturn]] void unexpected(std::string_view wanted) const;

private:
  void next();
  void skipBlanks();
  size_t measureToken() const;

  std::string_view rest, token;
  unsigned tokenLine = 1;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_PTX_LEXER_H
