// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched=gpu | FileCheck %s
// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched | FileCheck %s --check-prefix=CPU

// CHECK-LABEL: sched.alternative "sequence" up_to 2
// CHECK: sched.gemm
// CHECK: sched.collective reduce_scatter sum
// CHECK-LABEL: sched.alternative "pipeline" up_to 4
// CHECK: %[[CHANNEL:.*]] = sched.channel peer "gemm_reduce_scatter"
// CHECK: sched.acquire %[[CHANNEL]] on transfer
// CHECK: sched.gemm {{.*}} on side
// CHECK: %[[FIRST:.*]] = sched.record on side
// CHECK: sched.await %[[FIRST]] on transfer
// CHECK: sched.put {{.*}} on transfer
// CHECK: sched.signal {{.*}} on transfer
// CHECK: sched.gemm {{.*}}> {margin = 2
// CHECK: sched.put {{.*}} on transfer
// CHECK: sched.chunk_kernel collects reduce_scatter sum
// CHECK-LABEL: sched.alternative "kernel"
// CHECK: sched.gemm_kernel gemm_reduce_scatter
// CHECK: sched.chunk_kernel collects reduce_scatter sum
// CHECK-LABEL: sched.alternative "library pipeline"
// CHECK-NOT: sched.channel
// CHECK: sched.gemm
// CHECK: sched.collective reduce_scatter{{.*}} on transfer
// CHECK: sched.gemm
// CHECK: sched.collective reduce_scatter{{.*}} on transfer

// CPU-LABEL: sched.alternative "shared memory"
// CPU: %[[BOX:.*]] = sched.outbox
// CPU: sched.gemm {{.*}} to %[[BOX]]
// CPU: sched.signal
// CPU: sched.wait
// CPU: sched.reduce sum
// CPU-LABEL: sched.alternative "network"
// CPU: scf.for
// CPU: sched.gemm
// CPU: sched.signal %{{.*}}[
// CPU: sched.reduce sum
func.func @f(%x: tensor<?x16xbf16> {commfuse.max_size = 32}, %w: tensor<16x64xbf16>) -> tensor<?x64xbf16> attributes {commfuse.max_batch = 8} {
  %0 = commfuse.gemm_reduce_scatter sum %x, %w over [[0, 1, 2, 3]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      using [<sequence, upTo = 8>, <pipeline, chunks = 2, margin = 2, upTo = 16>, <kernel>, <pipeline, chunks = 2, library = true>]
      : (tensor<?x16xbf16>, tensor<16x64xbf16>) -> tensor<?x64xbf16>
  return %0 : tensor<?x64xbf16>
}
