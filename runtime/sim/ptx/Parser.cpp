//===- Parser.cpp - From PTX text to syntax -------------------------------===//

#include "sim/ptx/Lexer.h"
#include "sim/ptx/Syntax.h"

#include <algorithm>
#include <bit>
#include <charconv>

namespace commfuse::runtime::sim {
namespace {

constexpr unsigned kMaxNesting = 64;
constexpr uint64_t kMaxElements = uint64_t{1} << 30;

class Parser {
public:
  explicit Parser(std::string_view text) : lexer(text) {}

  ModuleSyntax parseModule() {
    ModuleSyntax module;
    lexer.expect(".version");
    lexer.take();
    lexer.expect(".target");
    module.target = parseName();
    while (lexer.accept(","))
      parseName();
    lexer.expect(".address_size");
    lexer.expect("64");
    while (!lexer.peek().empty()) {
      if (skipAnnotation() || lexer.accept(".visible") ||
          lexer.accept(".weak") || lexer.accept(".extern") ||
          lexer.accept(".common"))
        continue;
      if (lexer.peek() == ".entry" || lexer.peek() == ".func")
        parseFunction(module);
      else
        parseDeclaration(module.variables);
    }
    return module;
  }

private:
  /// Debug information and hints, which do not change behaviour.
  bool skipAnnotation() {
    if (lexer.peek() == ".loc" || lexer.peek() == ".file") {
      lexer.skipLine();
      return true;
    }
    if (lexer.peek() != ".section" && lexer.peek() != ".pragma")
      return false;
    std::string_view last = lexer.take() == ".section" ? "}" : ";";
    while (lexer.take() != last) {
    }
    return true;
  }

  std::string parseName() {
    std::string_view token = lexer.peek();
    if (token.empty() || !(std::isalpha(static_cast<unsigned char>(token[0])) ||
                           token.find_first_of("_$%") == 0))
      lexer.unexpected("a name");
    return std::string(lexer.take());
  }

  template <typename Number, typename... Base>
  Number parseDigits(std::string_view digits, Base... base) {
    Number value = 0;
    const char *end = digits.data() + digits.size();
    auto [stop, error] = std::from_chars(digits.data(), end, value, base...);
    if (error != std::errc() || stop != end)
      lexer.unexpected("a number");
    lexer.take();
    return value;
  }

  uint64_t parseInteger() {
    if (lexer.accept("-"))
      return -parseUnsigned();
    return parseUnsigned();
  }

  uint64_t parseUnsigned() {
    std::string_view digits = lexer.peek();
    if (digits.ends_with('U'))
      digits.remove_suffix(1);
    if (digits.starts_with("0x") || digits.starts_with("0X"))
      return parseDigits<uint64_t>(digits.substr(2), 16);
    if (digits.starts_with("0b"))
      return parseDigits<uint64_t>(digits.substr(2), 2);
    return parseDigits<uint64_t>(digits, digits.starts_with('0') ? 8 : 10);
  }

  uint64_t parseCount() {
    unsigned line = lexer.line();
    uint64_t count = parseUnsigned();
    if (count > kMaxElements)
      fail("PTX line ", line, ": ", count, " is too large");
    return count;
  }

  Operand parseLiteral() {
    bool negative = lexer.accept("-");
    std::string_view token = lexer.peek();
    Operand literal{Operand::Double};
    if (token.starts_with("0f") || token.starts_with("0F")) {
      literal.kind = Operand::Single;
      literal.value = parseDigits<uint32_t>(token.substr(2), 16) ^
                      (uint32_t{negative} << 31);
    } else if (token.starts_with("0d") || token.starts_with("0D")) {
      literal.value = parseDigits<uint64_t>(token.substr(2), 16) ^
                      (uint64_t{negative} << 63);
    } else if (token.find('.') != token.npos) {
      double real = parseDigits<double>(token);
      literal.value = std::bit_cast<uint64_t>(negative ? -real : real);
    } else {
      literal.kind = Operand::Integer;
      literal.value = negative ? -parseUnsigned() : parseUnsigned();
    }
    return literal;
  }

  std::vector<Operand> parseOperandsUntil(std::string_view last) {
    Nesting nesting(*this);
    std::vector<Operand> operands;
    while (!lexer.accept(last)) {
      if (!operands.empty())
        lexer.expect(",");
      operands.push_back(parseOperand());
    }
    return operands;
  }

  Operand parseOperand() {
    if (lexer.accept("{"))
      return {.kind = Operand::List, .elements = parseOperandsUntil("}")};
    if (lexer.accept("("))
      return {.kind = Operand::List, .elements = parseOperandsUntil(")")};
    if (lexer.accept("["))
      return {.kind = Operand::Address, .elements = parseOperandsUntil("]")};

    Operand operand;
    if (lexer.peek().find_first_of("-0123456789") == 0) {
      operand = parseLiteral();
    } else {
      operand.negated = lexer.accept("!");
      operand.name = parseName();
    }
    if (lexer.accept("+") || lexer.peek() == "-")
      operand.value += parseInteger();
    if (lexer.accept("|"))
      return {.kind = Operand::Pair,
              .elements = {operand, {.name = parseName()}}};
    return operand;
  }

  /// All of a declaration up to the name.
  Variable parseAttributes() {
    Variable variable;
    std::optional<Space> space;
    if (lexer.peek().starts_with('.'))
      space = parseSpace(lexer.peek().substr(1));
    if (!space)
      lexer.unexpected("a declaration");
    variable.space = *space;
    lexer.take();
    while (lexer.peek().starts_with('.')) {
      if (lexer.accept(".align")) {
        variable.alignment = parseCount();
      } else if (lexer.accept(".ptr")) {
        // What follows describes the memory pointed to.
        while (lexer.peek().starts_with('.'))
          if (lexer.take() == ".align")
            parseCount();
      } else if (auto type = parseType(lexer.peek().substr(1))) {
        variable.type = *type;
        lexer.take();
      } else {
        lexer.unexpected("a supported type");
      }
    }
    variable.alignment =
        std::max<uint64_t>({variable.alignment, variable.type.bytes(), 1});
    return variable;
  }

  Variable parseDeclarator(Variable variable) {
    variable.name = parseName();
    if (lexer.accept("<")) {
      variable.numbered = parseCount();
      lexer.expect(">");
    }
    if (lexer.accept("[")) {
      variable.elements = lexer.peek() == "]" ? 0 : parseCount();
      lexer.expect("]");
    }
    if (lexer.accept("=")) {
      variable.initializer = lexer.accept("{") ? parseOperandsUntil("}")
                                               : std::vector{parseOperand()};
      variable.elements =
          std::max<uint64_t>(variable.elements, variable.initializer.size());
    }
    return variable;
  }

  void parseDeclaration(std::vector<Variable> &variables) {
    Variable attributes = parseAttributes();
    do
      variables.push_back(parseDeclarator(attributes));
    while (lexer.accept(","));
    lexer.expect(";");
  }

  std::vector<Variable> parseParameters() {
    std::vector<Variable> parameters;
    if (!lexer.accept("("))
      return parameters;
    while (!lexer.accept(")")) {
      if (!parameters.empty())
        lexer.expect(",");
      parameters.push_back(parseDeclarator(parseAttributes()));
    }
    return parameters;
  }

  Dim3 parseDims() {
    Dim3 dims = {1, 1, 1};
    unsigned axis = 0;
    do
      dims[axis++] = parseCount();
    while (axis < dims.size() && lexer.accept(","));
    return dims;
  }

  LaunchBounds parseBounds() {
    LaunchBounds bounds;
    while (lexer.peek().starts_with('.')) {
      if (lexer.accept(".maxntid"))
        bounds.maxThreads = parseDims();
      else if (lexer.accept(".reqntid"))
        bounds.requiredThreads = parseDims();
      else if (lexer.accept(".reqnctapercluster"))
        bounds.cluster = parseDims();
      else if (lexer.accept(".minnctapersm"))
        bounds.minBlocks = parseCount();
      else if (lexer.accept(".maxnreg"))
        bounds.maxRegisters = parseCount();
      else if (!lexer.accept(".noreturn") &&
               !lexer.accept(".explicitcluster") && !skipAnnotation())
        lexer.unexpected("a supported directive");
    }
    return bounds;
  }

  void parseFunction(ModuleSyntax &module) {
    FunctionSyntax function;
    function.isEntry = lexer.take() == ".entry";
    function.results = parseParameters();
    function.name = parseName();
    function.parameters = parseParameters();
    function.bounds = parseBounds();
    if (lexer.accept(";"))
      return;
    lexer.expect("{");
    function.body = parseBody();
    module.functions.push_back(std::move(function));
  }

  std::vector<Statement> parseBody() {
    Nesting nesting(*this);
    std::vector<Statement> body;
    while (!lexer.accept("}"))
      if (!skipAnnotation() && !lexer.accept(";"))
        body.push_back(parseStatement());
    return body;
  }

  Statement parseStatement() {
    Statement statement{.line = lexer.line()};
    if (lexer.accept("{")) {
      statement.kind = Statement::Nested;
      statement.body = parseBody();
    } else if (lexer.peek().starts_with('.')) {
      statement.kind = Statement::Declaration;
      parseDeclaration(statement.variables);
    } else {
      if (lexer.accept("@"))
        statement.guard = parseOperand();
      statement.name = parseName();
      if (lexer.accept(":"))
        statement.kind = lexer.accept(".branchtargets")
                             ? Statement::BranchTargets
                             : Statement::Label;
      if (statement.kind != Statement::Label)
        statement.operands = parseOperandsUntil(";");
    }
    return statement;
  }

  /// Bounds the recursion, so that no text can overflow the stack.
  struct Nesting {
    explicit Nesting(Parser &parser) : depth(parser.depth) {
      if (++depth > kMaxNesting)
        fail("PTX line ", parser.lexer.line(), ": brackets nest too deeply");
    }
    ~Nesting() { --depth; }
    unsigned &depth;
  };

  Lexer lexer;
  unsigned depth = 0;
};

} // namespace

ModuleSyntax parsePtx(std::string_view text) {
  return Parser(text).parseModule();
}

} // namespace commfuse::runtime::sim
