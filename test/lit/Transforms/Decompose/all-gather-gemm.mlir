// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched=gpu | FileCheck %s
// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched | FileCheck %s --check-prefix=CPU

// CHECK-LABEL: sched.alternative "sequence" up_to 2
// CHECK: sched.collective all_gather
// CHECK: sched.gemm
// CHECK-LABEL: sched.alternative "pipeline" up_to 4
// CHECK: %[[CHANNEL:.*]] = sched.channel peer "all_gather_gemm" bytes 1024
// CHECK: sched.acquire %[[CHANNEL]]
// CHECK: sched.put {{.*}} on transfer
// CHECK: sched.signal {{.*}} on transfer
// CHECK: sched.wait %[[CHANNEL]][%{{.*}}]{{$}}
// CHECK: sched.gemm {{.*}}> {margin = 2
// CHECK: sched.wait {{.*}} on side
// CHECK: sched.gemm {{.*}} on side
// CHECK: %[[SIDE:.*]] = sched.record on side
// CHECK: sched.await %[[SIDE]]
// CHECK: sched.release %[[CHANNEL]]
// CHECK-LABEL: sched.alternative "kernel"
// CHECK: sched.channel peer "all_gather_gemm" bytes 1024
// CHECK: sched.acquire
// CHECK: sched.put {{.*}} on transfer
// CHECK: sched.gemm_kernel all_gather_gemm
// CHECK-LABEL: sched.alternative "library pipeline"
// CHECK-NOT: sched.channel
// The second gather is issued before the first GEMM.
// CHECK: sched.collective all_gather{{.*}} on transfer
// CHECK: sched.collective all_gather{{.*}} on transfer
// CHECK: sched.gemm
// CHECK: sched.copy {{.*}} strided
// CHECK: sched.gemm

// CPU-LABEL: sched.alternative "shared memory"
// CPU: sched.put
// CPU: sched.signal
// CPU: sched.wait
// CPU: sched.gemm
// CPU-LABEL: sched.alternative "network"
// CPU: sched.signal
// CPU: scf.for
// CPU: sched.wait %{{.*}}[
// CPU: sched.gemm
func.func @f(%x: tensor<?x16xbf16> {commfuse.max_size = 8}, %w: tensor<16x64xbf16>) -> tensor<?x64xbf16> attributes {commfuse.max_batch = 8} {
  %0 = commfuse.all_gather_gemm %x [%w] over [[0, 1, 2, 3]] tile <m = 64, n = 64, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      using [<sequence, upTo = 8>, <pipeline, chunks = 2, margin = 2, upTo = 16>, <kernel>, <pipeline, chunks = 2, library = true>]
      : (tensor<?x16xbf16>, tensor<16x64xbf16>) -> tensor<?x64xbf16>
  return %0 : tensor<?x64xbf16>
}
