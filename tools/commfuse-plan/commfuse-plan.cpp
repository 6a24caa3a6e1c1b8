//===- commfuse-plan.cpp - Explains the decisions about a program ---------===//

#include "Frontend.h"

#include "commfuse/Pipelines/Plan.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace cl = llvm::cl;

static cl::opt<bool> asJson("json", cl::desc("Print one JSON object"),
                            cl::cat(getToolCategory()));

static FailureOr<std::string> describePlan(ModuleOp module, Choices choices) {
  if (choices.target.empty())
    choices.target = Choices().target;
  FailureOr<Plan> plan = Plan::make(module, choices);
  if (failed(plan))
    return failure();
  std::string text;
  llvm::raw_string_ostream out(text);
  if (asJson)
    out << llvm::formatv("{0:2}\n", plan->toJson());
  else
    plan->print(out);
  return text;
}

int main(int argc, char **argv) {
  return runFrontend(argc, argv,
                     "Shows what commfuse decides about a program, and why\n",
                     "-", describePlan);
}
