//===- Vectorized.h - Loops compiled for the CPU at hand --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_VECTORIZED_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_VECTORIZED_H

namespace commfuse::runtime::cpu {

#ifdef __x86_64__
/// Without F16C, every conversion of an f16 is a call into a library.
template <typename Loop>
[[gnu::target("avx2,f16c"), gnu::flatten]] void runWithAvx2(Loop loop) {
  loop();
}
#endif

/// Runs `loop` as compiled for AVX2, if this CPU has it.
template <typename Loop>
void runVectorized(Loop loop) {
#ifdef __x86_64__
  // Every CPU with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2"))
    return runWithAvx2(loop);
#endif
  loop();
}

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_VECTORIZED_H
