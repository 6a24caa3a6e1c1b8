// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched=gpu | FileCheck %s
// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched | FileCheck %s --check-prefix=CPU

// CHECK-LABEL: sched.alternative "peer"
// CHECK: sched.chunk_kernel all_gather {{.*}}result_run
// NCCL needs the chunks one after another.
// CHECK-LABEL: sched.alternative "library"
// CHECK: %[[JOINED:.*]] = sched.temporary 96
// CHECK: sched.collective all_gather(%{{.*}}, %[[JOINED]])
// CHECK: sched.copy {{.*}} strided
// CPU-LABEL: sched.alternative "library"
// CPU: sched.collective all_gather{{.*}} runs(
// CPU-NOT: sched.copy
func.func @f(%x: tensor<3x4xf32>) -> tensor<3x8xf32> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] peer : tensor<3x4xf32> -> tensor<3x8xf32>
  return %0 : tensor<3x8xf32>
}
