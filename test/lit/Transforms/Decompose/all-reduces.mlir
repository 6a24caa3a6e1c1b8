// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched=gpu | FileCheck %s
// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched | FileCheck %s --check-prefix=CPU

// No batch is large enough for the written library.
// CHECK-LABEL: sched.alternative "push" up_to 16
// CHECK: sched.channel peer "push" {{.*}}holds_epochs
// CHECK: sched.all_reduce_kernel push sum
// CHECK-LABEL: sched.alternative "multimem" {
// CHECK: sched.channel peer "multimem" {{.*}}multicast
// These two serve machines without multicast, and without peer memory.
// CHECK-LABEL: sched.alternative "two_shot" {
// CHECK-LABEL: sched.alternative "library" {
// CHECK: sched.collective all_reduce sum
// CPU-LABEL: sched.alternative "push" up_to 16
// CPU: sched.collective all_reduce {{.*}}shots = 1
// CPU-LABEL: sched.alternative "multimem" {
// CPU: sched.collective all_reduce {{.*}}shots = 2
func.func @f(%x: tensor<?xf32> {commfuse.max_size = 100}) -> tensor<?xf32> attributes {commfuse.max_batch = 100} {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 64, multimem up_to 400, library> : tensor<?xf32>
  return %0 : tensor<?xf32>
}

// -----

// CHECK-LABEL: sched.alternative "one_shot" {
// CHECK-NOT: sched.alternative
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <one_shot> required : tensor<8xf32>
  return %0 : tensor<8xf32>
}
