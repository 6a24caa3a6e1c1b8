//===- Ops.h - Collectives and GEMMs on the CPU -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_OPS_H
#define COMMFUSE_RUNTIME_CPU_OPS_H

#include "cpu/Channel.h"
#include "cpu/Gemms.h"

namespace commfuse::runtime::cpu {

/// The slot that a communicating op needs.
size_t slotBytesFor(const Op &op);

/// `channel` is null if the op does not communicate.
PreparedOp prepareOp(const Op &op, Channel *channel, Gemms &gemms);

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_OPS_H
