// RUN: commfuse-opt %s --commfuse-lower=gpu | FileCheck %s

// Equal ops get two schedules, since only the second's input is in the scratch arena.
// CHECK: sched.execute @[[FIRST:all_reduce[_0-9a-z]*]] ins
// CHECK-NOT: sched.execute @[[FIRST]] ins
// CHECK-DAG: sched.schedule @[[FIRST]](%arg0: memref<64xf32>, %arg1: memref<64xf32> {sched.in_scratch})
// CHECK-DAG: sched.schedule {{.*}}(%arg0: memref<64xf32> {sched.in_scratch}, %arg1: memref<64xf32>)
func.func @f(%x: tensor<64xf32>) -> tensor<64xf32> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <multimem> : tensor<64xf32>
  %1 = commfuse.all_reduce sum %0 over [[0, 1]] using <multimem> : tensor<64xf32>
  return %1 : tensor<64xf32>
}
