//===- HostCodeGen.cpp - The shared object --------------------------------===//

#include "CodeGen.h"

#include "commfuse/Dialect/CommFuse.h"
#include "llvm/IR/Constants.h"
#include "llvm/Support/Program.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;
using namespace mlir::commfuse;

StringRef mlir::commfuse::detectHostCpu() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  for (StringRef needed : {"avx2", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
    if (!features.lookup(needed))
      return "generic";
  return "x86-64-v3";
}

FailureOr<std::string>
mlir::commfuse::linkProgram(ModuleOp host, StringRef hostCpu,
                            ArrayRef<std::pair<StringRef, StringRef>> symbols) {
  Location loc = UnknownLoc::get(host.getContext());
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module = translate(host, context);
  if (!module)
    return failure();
  for (auto [name, bytes] : symbols) {
    if (bytes.empty())
      continue;
    llvm::Constant *value = llvm::ConstantDataArray::getString(context, bytes);
    llvm::GlobalVariable *global =
        module->getOrInsertGlobal(name, value->getType());
    global->setInitializer(value);
    global->setConstant(true);
    global->setAlignment(llvm::Align(abi::kArenaAlignment));
  }

  FailureOr<std::string> object =
      emitCode(*module, {llvm::sys::getProcessTriple(), hostCpu.str()},
               llvm::CodeGenFileType::ObjectFile, loc);
  if (failed(object))
    return failure();
  llvm::ErrorOr<std::string> linker = llvm::sys::findProgramByName("cc");
  if (!linker)
    return emitError(loc) << "linking needs a C compiler, but there is no 'cc' "
                             "on the PATH";
  llvm::Expected<std::string> program =
      runTool(*linker, *object, "o",
              {"-shared", "-Wl,--no-undefined,--as-needed", "-lm"});
  if (!program)
    return emitError(loc) << toString(program.takeError());
  return std::move(*program);
}
