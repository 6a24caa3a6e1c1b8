//===- HostBuffer.h - Private memory for tensors ----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_HOSTBUFFER_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_HOSTBUFFER_H

#include "core/Posix.h"
#include "core/Sizes.h"

namespace commfuse::runtime::cpu {

/// Page-aligned, and in huge pages where the system allows: a GEMM strides
/// through its operands, and misses the TLB often otherwise.
inline Mapping allocateHostBuffer(size_t bytes) {
  checkFitsInMemory(bytes, "a buffer");
  Mapping buffer(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                 -1);
  madvise(buffer.data(), bytes, MADV_HUGEPAGE);
  return buffer;
}

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_HOSTBUFFER_H
