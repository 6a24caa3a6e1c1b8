//===- Gemms.h - Matrix products through oneDNN -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_GEMMS_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_GEMMS_H

#include "core/Operands.h"

#include <memory>

namespace commfuse::runtime::cpu {

/// Products, which share their temporary memory and so run one at a
/// time.
class Gemms {
public:
  explicit Gemms(int threads);
  ~Gemms();

  /// Does now what the first `run` of `shape` would.
  void prepare(const GemmShape &shape);
  void run(const GemmShape &shape, const GemmOperands &operands);

  static std::string describeLibrary();

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_GEMMS_H
