//===- Frontend.cpp - What commfuse-plan and commfuse-compile share -------===//

#include "Frontend.h"

#include "mlir/Parser/Parser.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace cl = llvm::cl;

cl::OptionCategory &mlir::commfuse::getToolCategory() {
  static cl::OptionCategory category("commfuse options");
  return category;
}

static cl::opt<std::string> inputPath(cl::Positional, cl::Required,
                                      cl::desc("FILE.mlir"),
                                      cl::cat(getToolCategory()));
static cl::opt<std::string> target("target", cl::value_desc("NAME|FILE.json"),
                                   cl::desc("The target profile"),
                                   cl::cat(getToolCategory()));
static cl::opt<FuseMode> fuse("fuse", cl::desc("When to fuse"),
                              getFuseModeValues(), cl::cat(getToolCategory()));
static cl::opt<AllReduceMode> allReduce("all-reduce",
                                        cl::desc("The all-reduce algorithm"),
                                        getAllReduceModeValues(),
                                        cl::cat(getToolCategory()));
static cl::opt<GemmMode> gemm("gemm", cl::desc("Who computes unfused GEMMs"),
                              getGemmModeValues(), cl::cat(getToolCategory()));

static int fail(const Twine &message) {
  llvm::errs() << "error: " << message << "\n";
  return EXIT_FAILURE;
}

int mlir::commfuse::runFrontend(
    int argc, char **argv, StringRef overview, const std::string &outputPath,
    function_ref<FailureOr<std::string>(ModuleOp, Choices)> produce) {
  llvm::InitLLVM llvmScope(argc, argv);
  cl::HideUnrelatedOptions(getToolCategory());
  cl::ParseCommandLineOptions(argc, argv, overview);
  if (llvm::sys::fs::equivalent(inputPath, outputPath))
    return fail("the output would overwrite the input, " + inputPath);
  auto file = llvm::MemoryBuffer::getFileOrSTDIN(inputPath);
  if (!file)
    return fail("cannot read " + inputPath + ": " + file.getError().message());

  StringRef text = (*file)->getBuffer();
  text.consume_front("\xEF\xBB\xBF");
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(
      llvm::MemoryBuffer::getMemBuffer(text, (*file)->getBufferIdentifier()),
      SMLoc());
  DialectRegistry registry;
  registerDialects(registry);
  MLIRContext context(registry);
  context.printOpOnDiagnostic(false);
  SourceMgrDiagnosticHandler located(sources, &context);
  ScopedDiagnosticHandler unlocated(&context, [](Diagnostic &diagnostic) {
    if (!isa<UnknownLoc>(diagnostic.getLocation()))
      return failure();
    bool isError = diagnostic.getSeverity() == DiagnosticSeverity::Error;
    llvm::errs() << (isError ? "error: " : "warning: ") << diagnostic << "\n";
    return success();
  });

  OwningOpRef<ModuleOp> module = parseSourceFile<ModuleOp>(sources, &context);
  if (!module)
    return EXIT_FAILURE;
  FailureOr<std::string> output =
      produce(*module, {target, fuse, allReduce, gemm});
  if (failed(output))
    return EXIT_FAILURE;
  if (llvm::Error error =
          llvm::writeToOutput(outputPath, [&](raw_ostream &out) {
            out << *output;
            return llvm::Error::success();
          }))
    return fail("cannot write " + toString(std::move(error)));
  return EXIT_SUCCESS;
}
