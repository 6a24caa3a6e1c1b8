//===- Main.cpp - Run a program on all of its ranks -----------------------===//

#include "Children.h"
#include "Run.h"

using namespace commfuse::run;

int main(int argc, char **argv) {
  return runTool("commfuse-run", [&] {
    if (std::optional<Options> options = parseOptions(argc, argv))
      run(*options);
  });
}
