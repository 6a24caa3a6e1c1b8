//===- commfuse-opt.cpp - Runs passes -------------------------------------===//

#include "Version.h"

#include "commfuse/Pipelines/Pipelines.h"
#include "commfuse/Pipelines/Source.h"
#include "commfuse/Support/Input.h"

#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace mlir;

/// The files that the options of passes may name.
static std::vector<std::string> findTargets(ArrayRef<char *> arguments) {
  std::vector<std::string> targets;
  for (StringRef rest : arguments)
    while (!(rest = rest.split("target=").second).empty()) {
      StringRef ends = rest.consume_front("\"")  ? "\""
                       : rest.consume_front("'") ? "'"
                                                 : " }";
      targets.emplace_back(rest.substr(0, rest.find_first_of(ends)));
    }
  return targets;
}

extern "C" int commfuseOptMain(int argc, char **argv) {
  DialectRegistry registry;
  commfuse::registerDialects(registry);
  commfuse::registerPasses();
  commfuse::setVersionPrinter();
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "Runs commfuse's passes\n", registry);
  auto config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));

  llvm::InitLLVM llvmScope(argc, argv);
  llvm::ExitOnError check("error: ");
  check(commfuse::checkSparesInputs(output, input));
  check(commfuse::checkSparesInputs(output, findTargets(ArrayRef(argv, argc))));
  auto source = check(commfuse::readSource(input));
  std::string text;
  llvm::raw_string_ostream stream(text);
  LogicalResult result =
      MlirOptMain(stream, std::move(source), registry, config);
  // With --split-input-file, the other parts' output is still of use.
  if (succeeded(result) || output == "-")
    check(llvm::writeToOutput(output, [&](raw_ostream &out) {
      out << text;
      return llvm::Error::success();
    }));
  return asMainReturnCode(result);
}
