//===- Source.cpp - From a user's text to a module ------------------------===//

#include "commfuse/Pipelines/Source.h"
#include "commfuse/Pipelines/Pipelines.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace mlir::commfuse;

/// Empty if all is well. Deep nesting would overflow the parser's stack.
static std::string explainUnparsable(StringRef text) {
  constexpr int kDeepest = 256;
  if (isBytecode(llvm::MemoryBufferRef(text, "")))
    return "";
  if (!llvm::json::isUTF8(text))
    return "it is not UTF-8 text";
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at).starts_with("//"))
      at = std::min(text.find_first_of("\r\n", at), text.size());
    else if (text[at] == '"')
      for (++at; at < text.size() && text[at] != '"'; ++at)
        at += text[at] == '\\';
    else if (StringRef("([{<").contains(text[at]) && ++depth > kDeepest)
      return "its brackets nest more than " + std::to_string(kDeepest) +
             " deep";
    else if (StringRef(")]}>").contains(text[at]) && depth > 0 &&
             text[at - 1] != '-')
      --depth;
  }
  return "";
}

FailureOr<std::string> mlir::commfuse::processSource(
    StringRef text, StringRef name, raw_ostream &diagnostics,
    function_ref<FailureOr<std::string>(ModuleOp)> produce) {
  text.consume_front("\xEF\xBB\xBF");
  if (std::string why = explainUnparsable(text); !why.empty()) {
    diagnostics << "error: cannot read " << name << ": " << why << "\n";
    return failure();
  }
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, name),
                             SMLoc());
  DialectRegistry registry;
  registerDialects(registry);
  MLIRContext context(registry);
  context.printOpOnDiagnostic(false);
  SourceMgrDiagnosticHandler located(sources, &context, diagnostics);
  ScopedDiagnosticHandler unlocated(&context, [&](Diagnostic &diagnostic) {
    if (!isa<UnknownLoc>(diagnostic.getLocation()))
      return failure();
    bool isError = diagnostic.getSeverity() == DiagnosticSeverity::Error;
    diagnostics << (isError ? "error: " : "warning: ") << diagnostic << "\n";
    return success();
  });

  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (!module)
    return failure();
  return produce(*module);
}
