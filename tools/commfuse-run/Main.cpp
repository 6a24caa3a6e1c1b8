//===- Main.cpp - Run a program on all of its ranks -----------------------===//

#include "Children.h"
#include "Run.h"

#include <cstdio>

using namespace commfuse::run;

int main(int argc, char **argv) {
  try {
    holdSignals();
    if (std::optional<Options> options = parseOptions(argc, argv))
      run(*options);
    return 0;
  } catch (const Exit &exit) {
    if (!exit.message.empty())
      std::fprintf(stderr, "commfuse-run: error: %s\n", exit.message.c_str());
    return exit.status;
  } catch (const std::exception &error) {
    std::fprintf(stderr, "commfuse-run: error: %s\n", error.what());
    return 1;
  }
}
