//===- commfuse-plan.cpp - Explains the decisions about a program ---------===//

#include "Frontend.h"

#include "commfuse/Pipelines/Plan.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace cl = llvm::cl;

static cl::opt<bool> asJson("json", cl::desc("Print one JSON object"),
                            cl::cat(getToolCategory()));
static cl::opt<std::string> htmlPath("html", cl::value_desc("OUT"),
                                     cl::init("-"),
                                     cl::desc("Also write the plan as a page"),
                                     cl::cat(getToolCategory()));

int main(int argc, char **argv) {
  // Beside a page in a file, the summary is printed once the page is written.
  std::string summary;
  auto describe = [&](ModuleOp module,
                      Choices choices) -> FailureOr<std::string> {
    if (choices.target.empty())
      choices.target = Choices().target;
    FailureOr<Plan> plan = Plan::make(module, choices);
    if (failed(plan))
      return failure();
    std::string page;
    llvm::raw_string_ostream summaryOut(summary), pageOut(page);
    if (asJson)
      summaryOut << llvm::formatv("{0:2}\n", plan->toJson());
    else
      plan->print(summaryOut);
    if (!htmlPath.getNumOccurrences())
      return summary;
    plan->printHtml(pageOut);
    return page;
  };
  int status = runFrontend(
      argc, argv, "Shows what commfuse decides about a program, and why\n",
      htmlPath, describe);
  if (status == EXIT_SUCCESS && htmlPath != "-")
    llvm::outs() << summary;
  return status;
}
