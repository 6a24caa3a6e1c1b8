// RUN: commfuse-opt %s --convert-commfuse-to-launches=gpu | FileCheck %s

// CHECK-LABEL: @outer_dimension
// CHECK-NOT: linalg.transpose
// CHECK: commfuse.launch all_gather ins(%arg0 : tensor<1x4x8xf32>)
// CHECK-NOT: linalg.transpose
func.func @outer_dimension(%x: tensor<1x4x8xf32>) -> tensor<1x8x8xf32> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<1x4x8xf32> -> tensor<1x8x8xf32>
  return %0 : tensor<1x8x8xf32>
}

// CHECK-LABEL: @inner_dimension
// CHECK: %[[PARTS:.*]] = linalg.transpose {{.*}} outs(%{{.*}} : tensor<2x3x4xf32>)
// CHECK: commfuse.launch reduce_scatter ins(%[[PARTS]]
func.func @inner_dimension(%x: tensor<3x8xf32>) -> tensor<3x4xf32> {
  %0 = commfuse.reduce_scatter sum %x dim 1 over [[0, 1]] : tensor<3x8xf32> -> tensor<3x4xf32>
  return %0 : tensor<3x4xf32>
}

// CHECK-LABEL: @product
// CHECK: commfuse.launch gemm_reduce_scatter
// CHECK-SAME: product<m = 4, n = 2, k = 8, inputType = f16, resultType = f32, transposed = true, bias = false>
func.func @product(%x: tensor<4x8xf16>, %w: tensor<2x8xf16>) -> tensor<2x2xf32> {
  %0 = commfuse.gemm_reduce_scatter sum %x, %w transposed over [[0, 1]] : (tensor<4x8xf16>, tensor<2x8xf16>) -> tensor<2x2xf32>
  return %0 : tensor<2x2xf32>
}

// CHECK-LABEL: @sum_of_no_terms
// CHECK-NOT: commfuse.launch
// CHECK: linalg.broadcast ins(%arg2
func.func @sum_of_no_terms(%x: tensor<4x0xf32>, %w: tensor<0x2xf32>, %b: tensor<2xf32>) -> tensor<4x2xf32> {
  %0 = commfuse.gemm %x, %w bias %b : (tensor<4x0xf32>, tensor<0x2xf32>, tensor<2xf32>) -> tensor<4x2xf32>
  return %0 : tensor<4x2xf32>
}
