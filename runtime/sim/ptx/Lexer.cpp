//===- Lexer.cpp - PTX text as tokens -------------------------------------===//

#include "sim/ptx/Lexer.h"

#include <algorithm>

namespace commfuse::runtime::sim {

static bool isWordCharacter(unsigned char c) {
  return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
}

std::string_view Lexer::take() {
  if (token.empty())
    unexpected("more text");
  std::string_view taken = token;
  next();
  return taken;
}

bool Lexer::accept(std::string_view expected) {
  if (token != expected)
    return false;
  next();
  return true;
}

void Lexer::expect(std::string_view expected) {
  if (!accept(expected))
    unexpected(concat("'", expected, "'"));
}

void Lexer::skipLine() {
  rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
  next();
}

void Lexer::unexpected(std::string_view wanted) const {
  fail("PTX line ", tokenLine, ": expected ", wanted, ", found ",
       token.empty() ? "the end of the text" : concat("'", token, "'"));
}

void Lexer::next() {
  skipBlanks();
  token = rest.substr(0, rest.empty() ? 0 : measureToken());
  rest.remove_prefix(token.size());
}

void Lexer::skipBlanks() {
  while (!rest.empty()) {
    size_t length = 1;
    if (rest.starts_with("//"))
      length = rest.find('\n');
    else if (rest.starts_with("/*"))
      length = std::min(rest.find("*/", 2), rest.size()) + 2;
    else if (!std::isspace(static_cast<unsigned char>(rest[0])))
      return;
    std::string_view skipped = rest.substr(0, length);
    tokenLine += std::ranges::count(skipped, '\n');
    rest.remove_prefix(skipped.size());
  }
}

size_t Lexer::measureToken() const {
  if (rest[0] == '"')
    return std::min(rest.find('"', 1), rest.size()) + 1;
  if (!isWordCharacter(rest[0]))
    return 1;
  // An opcode keeps its modifiers, but ".reg.b32" is two directives.
  bool isDirective = rest[0] == '.';
  size_t length = 1;
  while (length < rest.size()) {
    if (rest.substr(length).starts_with("::"))
      length += 2;
    else if (isWordCharacter(rest[length]) &&
             !(isDirective && rest[length] == '.'))
      ++length;
    else
      break;
  }
  return length;
}

} // namespace commfuse::runtime::sim
