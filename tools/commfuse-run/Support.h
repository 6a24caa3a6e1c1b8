//===- Support.h - What every part of commfuse-run uses ---------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_SUPPORT_H
#define COMMFUSE_TOOLS_RUN_SUPPORT_H

#include "core/Posix.h"
#include "core/VaryingType.h"

#include <memory>

namespace commfuse::run {

// The runtime's header-only helpers. Its code is reached through the C ABI.
using namespace runtime;

inline void check(CommfuseStatus status) {
  if (status != COMMFUSE_OK)
    fail(commfuseGetLastError());
}

struct CloseProgram {
  void operator()(CommfuseProgram *program) const {
    commfuseCloseProgram(program);
  }
};

using OwnedProgram = std::unique_ptr<CommfuseProgram, CloseProgram>;

inline OwnedProgram openProgram(const std::string &path) {
  CommfuseProgram *program;
  check(commfuseOpenProgram(path.c_str(), &program));
  return OwnedProgram(program);
}

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_SUPPORT_H
