//===- commfuse-compile.cpp - Compiles a program --------------------------===//

#include "Frontend.h"
#include "Version.h"

#include "commfuse-rt/Runtime.h"
#include "commfuse/Pipelines/Compile.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace cl = llvm::cl;

static cl::opt<std::string> outputPath("o", cl::Required,
                                       cl::value_desc("program.so"),
                                       cl::desc("The file to write"),
                                       cl::cat(getToolCategory()));
static cl::opt<Device> device(
    "device", cl::desc("Where the program will run"),
    cl::values(clEnumValN(Device::Cpu, "cpu", "the default"),
               clEnumValN(Device::Cuda, "cuda", "GPUs, or the simulator")),
    cl::cat(getToolCategory()));
static cl::opt<Artifact> artifact(
    "emit", cl::desc("What to write"),
    cl::values(clEnumValN(Artifact::SharedObject, "program", "the default"),
               clEnumValN(Artifact::Ptx, "ptx", "its kernels"),
               clEnumValN(Artifact::Manifest, "manifest", "its manifest"),
               clEnumValN(Artifact::Tiles, "tiles",
                          "the tiles that suit all of its GEMMs, for tuning")),
    cl::cat(getToolCategory()));

static std::string getDefaultTarget() {
  if (device == Device::Cpu)
    return "host";
  // With no GPU here, the program is for the simulator or another machine.
  const char *found = commfuseFindGpuTarget();
  return found ? found : Choices().target;
}

static FailureOr<std::string> compileProgram(ModuleOp module, Choices choices) {
  if (artifact == Artifact::Ptx && device != Device::Cuda)
    return emitError(UnknownLoc::get(module.getContext()))
           << "--emit ptx needs --device cuda";
  if (choices.target.empty())
    choices.target = getDefaultTarget();
  return compile(module, device, choices, artifact);
}

int main(int argc, char **argv) {
  setVersionPrinter();
  return runFrontend(argc, argv, "Compiles a per-rank program\n",
                     outputPath.getValue(), compileProgram);
}
