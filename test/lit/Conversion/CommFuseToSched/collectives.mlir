// RUN: commfuse-opt %s --convert-commfuse-to-sched=gpu > %t
// RUN: FileCheck %s < %t
// RUN: FileCheck %s --check-prefix=STEPS < %t

// CHECK-LABEL: @outer_dimension
// CHECK-NOT: linalg.transpose
// CHECK: sched.execute @all_gather_{{.*}} ins(%arg0 : tensor<1x4x8xf32>)
// CHECK-NOT: linalg.transpose
func.func @outer_dimension(%x: tensor<1x4x8xf32>) -> tensor<1x8x8xf32> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<1x4x8xf32> -> tensor<1x8x8xf32>
  return %0 : tensor<1x8x8xf32>
}

// CHECK-LABEL: @inner_dimension
// CHECK: %[[PARTS:.*]] = linalg.transpose {{.*}} outs(%{{.*}} : tensor<2x3x4xf32>)
// CHECK: sched.execute @reduce_scatter_{{.*}} ins(%[[PARTS]]
func.func @inner_dimension(%x: tensor<3x8xf32>) -> tensor<3x4xf32> {
  %0 = commfuse.reduce_scatter sum %x dim 1 over [[0, 1]] : tensor<3x8xf32> -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

// CHECK-LABEL: @product
// CHECK: sched.execute @gemm_reduce_scatter_
// STEPS-DAG: sched.gemm {{.*}}<m = 4, n = 2, k = 8, inputType = f16, resultType = f32, transposed = true, bias = false>
func.func @product(%x: tensor<4x8xf16>, %w: tensor<2x8xf16>) -> tensor<2x2xf32> {
  %0 = commfuse.gemm_reduce_scatter sum %x, %w transposed over [[0, 1]] : (tensor<4x8xf16>, tensor<2x8xf16>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}

// CHECK-LABEL: @sum_of_no_terms
// CHECK-NOT: sched.execute
// CHECK: linalg.broadcast ins(%arg2
func.func @sum_of_no_terms(%x: tensor<4x0xf32>, %w: tensor<0x2xf32>, %b: tensor<2xf32>) -> tensor<4x2xf32> {
  %0 = commfuse.gemm %x, %w bias %b : (tensor<4x0xf32>, tensor<0x2xf32>, tensor<2xf32>) -> tensor<4x2xf32>
  return %0 : tensor<4x2xf32>
}

// CHECK-LABEL: @in_place
// CHECK-NOT: linalg.transpose
// CHECK: sched.execute @all_to_all_
// STEPS-DAG: sched.chunk_kernel all_to_all {{.*}}input_run = #sched.run<elements = 12, varies = false>, result_run = #sched.run<elements = 3, varies = false>
// CHECK-NOT: linalg.transpose
func.func @in_place(%x: tensor<5x8x3xf32>) -> tensor<5x4x6xf32> {
  %0 = commfuse.all_to_all %x split 1 concat 2 over [[0, 1]] peer : tensor<5x8x3xf32> -> tensor<5x4x6xf32>
  return %0 : tensor<5x4x6xf32>
}

// The copy that joins the parts comes after the wait.
// CHECK-LABEL: @started
// CHECK: %[[EARLY:.*]]:2 = sched.execute @all_gather_{{.*}}, !sched.token
// CHECK: arith.negf
// CHECK: sched.join %[[EARLY]]#1 ins(%arg0 : {{.*}}) outs(%[[EARLY]]#0 :
// CHECK: linalg.transpose
func.func @started(%x: tensor<3x4xf32>) -> (tensor<3x8xf32>, tensor<3x4xf32>) {
  %token = commfuse.start {
    %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<3x4xf32> -> tensor<3x8xf32>
    commfuse.yield %0 : tensor<3x8xf32>
  }
  %1 = arith.negf %x : tensor<3x4xf32>
  %2 = commfuse.wait %token : tensor<3x8xf32>
  return %2, %1 : tensor<3x8xf32>, tensor<3x4xf32>
}
