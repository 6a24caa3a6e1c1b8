// RUN: commfuse-opt %s --convert-linalg-to-commfuse --cse | FileCheck %s

// CHECK-LABEL: @zero_start
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %arg0, %arg1 : {{.*}} -> tensor<4x2xf32>
// CHECK-NEXT: return %[[Y]]
func.func @zero_start(%x: tensor<4x8xbf16>, %w: tensor<8x2xbf16>) -> tensor<4x2xf32> {
  %zero = arith.constant dense<0.0> : tensor<4x2xf32>
  %0 = linalg.matmul ins(%x, %w : tensor<4x8xbf16>, tensor<8x2xbf16>) outs(%zero : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %0 : tensor<4x2xf32>
}

// CHECK-LABEL: @other_start_and_transposed_weight
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %arg0, %arg1 transposed
// CHECK-NEXT: arith.addf %[[Y]], %arg2
func.func @other_start_and_transposed_weight(%x: tensor<4x8xf32>, %w: tensor<2x8xf32>, %c: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %0 = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<4x8xf32>, tensor<2x8xf32>) outs(%c : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %0 : tensor<4x2xf32>
}

// CHECK-LABEL: @leading_dimensions_become_rows
// CHECK: %[[X:.*]] = tensor.collapse_shape %arg0 {{.*}} into tensor<12x8xf32>
// CHECK: %[[Y:.*]] = commfuse.gemm %[[X]], %arg1
// CHECK: tensor.expand_shape %[[Y]]
func.func @leading_dimensions_become_rows(%x: tensor<3x4x8xf32>, %w: tensor<8x2xf32>) -> tensor<3x4x2xf32> {
  %zero = arith.constant dense<0.0> : tensor<3x4x2xf32>
  %0 = linalg.contract indexing_maps = [affine_map<(b, m, n, k) -> (b, m, k)>, affine_map<(b, m, n, k) -> (k, n)>, affine_map<(b, m, n, k) -> (b, m, n)>]
      ins(%x, %w : tensor<3x4x8xf32>, tensor<8x2xf32>) outs(%zero : tensor<3x4x2xf32>) -> tensor<3x4x2xf32>
  return %0 : tensor<3x4x2xf32>
}

// CHECK-LABEL: @batched_and_integer_products_stay
// CHECK-NEXT: linalg.batch_matmul
// CHECK-NEXT: linalg.matmul
func.func @batched_and_integer_products_stay(%x: tensor<2x4x4xf32>, %i: tensor<4x4xi32>) -> (tensor<2x4x4xf32>, tensor<4x4xi32>) {
  %0 = linalg.batch_matmul ins(%x, %x : tensor<2x4x4xf32>, tensor<2x4x4xf32>) outs(%x : tensor<2x4x4xf32>) -> tensor<2x4x4xf32>
  %1 = linalg.matmul ins(%i, %i : tensor<4x4xi32>, tensor<4x4xi32>) outs(%i : tensor<4x4xi32>) -> tensor<4x4xi32>
  return %0, %1 : tensor<2x4x4xf32>, tensor<4x4xi32>
}

// CHECK-LABEL: @batch
// CHECK: commfuse.batch_gemm %arg0, %arg0
// CHECK: linalg.batch_matmul ins(%arg1
func.func @batch(%x: tensor<3x16x16xf32>, %tiny: tensor<3x8x8xf32>) -> (tensor<3x16x16xf32>, tensor<3x8x8xf32>) {
  %0 = linalg.batch_matmul ins(%x, %x : tensor<3x16x16xf32>, tensor<3x16x16xf32>) outs(%x : tensor<3x16x16xf32>) -> tensor<3x16x16xf32>
  %1 = linalg.batch_matmul ins(%tiny, %tiny : tensor<3x8x8xf32>, tensor<3x8x8xf32>) outs(%tiny : tensor<3x8x8xf32>) -> tensor<3x8x8xf32>
  return %0, %1 : tensor<3x16x16xf32>, tensor<3x8x8xf32>
}
