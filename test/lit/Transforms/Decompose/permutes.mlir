// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched=gpu | FileCheck %s
// RUN: commfuse-opt %s --split-input-file --convert-commfuse-to-sched | FileCheck %s --check-prefix=CPU

// In a ring, all members have the same roles.
// CHECK-LABEL: sched.alternative "peer"
// CHECK-NOT: scf.if
// CHECK: sched.channel peer "collective_permute_2_0_1" bytes 32
// CHECK: sched.acquire
// CHECK: sched.put
// CHECK: sched.signal
// CHECK: sched.wait
// CHECK: sched.copy
// CHECK: sched.release
// CHECK-LABEL: sched.alternative "library"
// CHECK: sched.collective collective_permute{{.*}}sources = array<i64: 2, 0, 1>
// CHECK-NOT: sched.clear
// CPU-LABEL: sched.alternative "shared memory"
// CPU: sched.put
// CPU: sched.wait
// CPU: sched.copy
// CPU-LABEL: sched.alternative "network"
// CPU: sched.put %{{.*}} to %{{.*}}[
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = commfuse.collective_permute %x from [2, 0, 1] over [[0, 1, 2]] peer : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: sched.alternative "library"
// CHECK: sched.collective collective_permute
// CHECK: scf.if
// CHECK: sched.clear
// CHECK-LABEL: sched.alternative "peer"
// CHECK: scf.if
// CHECK: sched.put
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = commfuse.collective_permute %x from [-1, 0] over [[0, 1]] : tensor<8xf32>
  return %0 : tensor<8xf32>
}

// -----

// CHECK-LABEL: sched.alternative "library"
// CHECK: sched.collective broadcast{{.*}}root = 1
// CHECK-LABEL: sched.alternative "peer"
// CHECK: scf.if
// CHECK: scf.for
// CHECK: sched.put
func.func @f(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = commfuse.broadcast %x root 1 over [[0, 1, 2]] : tensor<8xf32>
  return %0 : tensor<8xf32>
}
