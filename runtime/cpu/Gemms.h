//===- Gemms.h - Matrix products through oneDNN -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_GEMMS_H
#define COMMFUSE_RUNTIME_CPU_GEMMS_H

#include "core/Operands.h"

#include <memory>

namespace commfuse::runtime::cpu {

/// Prepared products, which share their temporary memory and so run one at a
/// time.
class Gemms {
public:
  explicit Gemms(int threads);
  ~Gemms();

  void prepare(const GemmShape &shape);
  /// `shape` must have been prepared.
  void run(const GemmShape &shape, const GemmOperands &operands);

private:
  struct State;
  std::unique_ptr<State> state;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_GEMMS_H
