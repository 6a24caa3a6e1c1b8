//===- HostCodeGen.cpp - The shared object --------------------------------===//

#include "CodeGen.h"

#include "commfuse/Dialect/CommFuse.h"
#include "llvm/ADT/PostOrderIterator.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/IR/CFG.h"
#include "llvm/IR/Constants.h"
#include "llvm/IR/Instructions.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/Utils/CodeExtractor.h"

using namespace mlir;
using namespace mlir::commfuse;

StringRef mlir::commfuse::detectHostCpu() {
  llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  for (StringRef needed : {"avx2", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
    if (!features.lookup(needed))
      return "generic";
  return "x86-64-v3";
}

/// LLVM calls this even where it only moves a bf16 value, as round a loop, and
/// GCC has it only from version 13 on. A NaN keeps its bits if it can.
static constexpr char kRoundToBFloat16[] = R"(
define weak hidden bfloat @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %rounded = lshr i32 %sum, 16
  %payload = and i32 %high, 127
  %lost = icmp eq i32 %payload, 0
  %quiet = or i32 %high, 64
  %nan = select i1 %lost, i32 %quiet, i32 %high
  %isNan = fcmp uno float %x, 0.0
  %wide = select i1 %isNan, i32 %nan, i32 %rounded
  %narrow = trunc i32 %wide to i16
  %y = bitcast i16 %narrow to bfloat
  ret bfloat %y
})";

static void defineBFloat16Rounding(llvm::Module &module) {
  llvm::SMDiagnostic problem;
  if (llvm::parseAssemblyInto({kRoundToBFloat16, "bf16"}, &module, nullptr,
                              problem))
    llvm::reportFatalInternalError(problem.getMessage());
}

/// Each op ends a block, and several of LLVM's passes take quadratic time
/// in the length of a function. So long runs of blocks become functions, in
/// several levels, since each extraction scans the function that it is from.
static void splitLongRuns(llvm::Function &function) {
  constexpr size_t kShortest = 8, kLeastRun = 64, kMostRuns = 32;
  if (function.size() < 2 * kLeastRun)
    return;
  size_t runBlocks = std::max(kLeastRun, function.size() / kMostRuns);
  llvm::ReversePostOrderTraversal<llvm::Function *> order(&function);
  std::vector<SetVector<llvm::BasicBlock *>> runs(1);
  for (llvm::BasicBlock *block : llvm::drop_begin(order)) {
    auto isInRun = [&](llvm::BasicBlock *other) {
      return runs.back().contains(other);
    };
    if (runs.back().size() == runBlocks ||
        !llvm::all_of(llvm::predecessors(block), isInRun))
      runs.emplace_back();
    if (!isa<llvm::ReturnInst>(block->getTerminator()))
      runs.back().insert(block);
  }
  llvm::CodeExtractorAnalysisCache cache(function);
  for (const auto &run : runs)
    if (run.size() >= kShortest)
      if (llvm::Function *part =
              llvm::CodeExtractor(run.getArrayRef()).extractCodeRegion(cache))
        splitLongRuns(*part);
}

FailureOr<std::string>
mlir::commfuse::linkProgram(ModuleOp host, StringRef hostCpu,
                            ArrayRef<std::pair<StringRef, StringRef>> symbols) {
  Location loc = UnknownLoc::get(host.getContext());
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module = translate(host, context);
  if (!module)
    return failure();
  for (llvm::Function *function :
       llvm::to_vector(llvm::make_pointer_range(*module)))
    if (!function->hasLocalLinkage())
      splitLongRuns(*function);
  for (llvm::Function &function : *module)
    if (function.hasLocalLinkage())
      function.addFnAttr(llvm::Attribute::NoInline);
  defineBFloat16Rounding(*module);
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
  llvm::Expected<std::string> program = linkSharedObject(*object);
  if (!program)
    return emitError(loc) << toString(program.takeError());
  return std::move(*program);
}
