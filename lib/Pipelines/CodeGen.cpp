//===- CodeGen.cpp - What host and kernel code generation share -----------===//

#include "CodeGen.h"

#include "mlir/ExecutionEngine/OptUtils.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/Signals.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace mlir::commfuse;

std::unique_ptr<llvm::Module>
mlir::commfuse::translate(Operation *module, llvm::LLVMContext &context) {
  WalkResult walk = module->getRegion(0).walk([](Operation *op) -> WalkResult {
    if (llvm::is_contained({"llvm", "nvvm", "builtin"},
                           op->getName().getDialectNamespace()))
      return success();
    return emitError(op->getLoc())
           << "unsupported op '" << op->getName() << "'";
  });
  return walk.wasInterrupted() ? nullptr
                               : translateModuleToLLVMIR(module, context);
}

static void initializeTargets() {
  [[maybe_unused]] static bool once = [] {
    llvm::InitializeAllTargetInfos();
    llvm::InitializeAllTargets();
    llvm::InitializeAllTargetMCs();
    llvm::InitializeAllAsmPrinters();
    return true;
  }();
}

FailureOr<std::string> mlir::commfuse::emitCode(llvm::Module &module,
                                                const Machine &machine,
                                                llvm::CodeGenFileType type,
                                                Location loc) {
  initializeTargets();
  llvm::Triple triple(machine.triple);
  std::string problem;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(triple, problem);
  if (!target)
    return emitError(loc) << problem;
  std::unique_ptr<llvm::TargetMachine> backend(target->createTargetMachine(
      triple, machine.cpu, machine.features, {}, llvm::Reloc::PIC_, {},
      llvm::CodeGenOptLevel::Aggressive));
  module.setTargetTriple(triple);
  module.setDataLayout(backend->createDataLayout());
  if (llvm::Error error =
          makeOptimizingTransformer(3, 0, backend.get())(&module))
    return emitError(loc) << toString(std::move(error));

  SmallString<0> code;
  llvm::raw_svector_ostream stream(code);
  llvm::legacy::PassManager passes;
  if (backend->addPassesToEmitFile(passes, stream, nullptr, type))
    return emitError(loc) << "LLVM cannot emit code for " << machine.triple;
  passes.run(module);
  return std::string(code);
}

namespace {
/// Removed on destruction, and on a fatal signal.
class ScratchFile {
public:
  explicit ScratchFile(StringRef suffix) {
    error = llvm::sys::fs::createTemporaryFile("commfuse", suffix, path);
    remover.setFile(path, !error);
    llvm::sys::RemoveFileOnSignal(path);
  }
  ~ScratchFile() { llvm::sys::DontRemoveFileOnSignal(path); }

  llvm::Expected<std::string> read() const {
    auto buffer = llvm::MemoryBuffer::getFile(path);
    if (!buffer)
      return llvm::createFileError(path, buffer.getError());
    return (*buffer)->getBuffer().str();
  }

  SmallString<128> path;
  std::error_code error;

private:
  llvm::FileRemover remover;
};
} // namespace

llvm::Expected<std::string>
mlir::commfuse::runTool(StringRef program, StringRef input,
                        StringRef inputSuffix, ArrayRef<StringRef> arguments) {
  ScratchFile source(inputSuffix), output("out"), log("log");
  for (const ScratchFile *file : {&source, &output, &log})
    if (file->error)
      return llvm::createStringError("cannot create a temporary file: " +
                                     file->error.message());
  if (llvm::Error error =
          llvm::writeToOutput(source.path, [&](raw_ostream &out) {
            out << input;
            return llvm::Error::success();
          }))
    return error;

  SmallVector<StringRef> command = {program, source.path};
  llvm::append_range(command, arguments);
  command.append({"-o", output.path});
  std::string problem;
  if (llvm::sys::ExecuteAndWait(program, command, std::nullopt,
                                {StringRef(), log.path.str(), log.path.str()},
                                0, 0, &problem) == 0)
    return output.read();
  llvm::Expected<std::string> messages = log.read();
  if (!messages)
    return messages.takeError();
  return llvm::createStringError(program + " failed: " + problem +
                                 StringRef(*messages).trim());
}
