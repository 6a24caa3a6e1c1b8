// RUN: commfuse-opt %s --commfuse-see-through-views | FileCheck %s

// CHECK-LABEL: @sequence_major
// CHECK: %[[X:.*]] = tensor.collapse_shape %arg0
// CHECK: %[[ALL:.*]] = commfuse.all_gather %[[X]] dim 0 {{.*}} -> tensor<12x8xf32>
// CHECK: %[[Y:.*]] = commfuse.gemm %[[ALL]]
// CHECK: %[[PART:.*]] = commfuse.reduce_scatter sum %[[Y]] dim 0
// CHECK: tensor.expand_shape %[[PART]]
func.func @sequence_major(%x: tensor<2x3x8xf32>, %w: tensor<8x8xf32>) -> tensor<2x3x8xf32> {
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<2x3x8xf32> -> tensor<4x3x8xf32>
  %1 = tensor.collapse_shape %0 [[0, 1], [2]] : tensor<4x3x8xf32> into tensor<12x8xf32>
  %2 = commfuse.gemm %1, %w : (tensor<12x8xf32>, tensor<8x8xf32>) -> tensor<12x8xf32>
  %3 = tensor.expand_shape %2 [[0, 1], [2]] output_shape [4, 3, 8] : tensor<12x8xf32> into tensor<4x3x8xf32>
  %4 = commfuse.reduce_scatter sum %3 dim 0 over [[0, 1]] : tensor<4x3x8xf32> -> tensor<2x3x8xf32>
  return %4 : tensor<2x3x8xf32>
}

// The members' rows interleave.
// CHECK-LABEL: @batch_major
// CHECK-NEXT: commfuse.all_gather %arg0 dim 1
func.func @batch_major(%x: tensor<3x2x8xf32>, %w: tensor<8x8xf32>) -> tensor<12x8xf32> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<3x2x8xf32> -> tensor<3x4x8xf32>
  %1 = tensor.collapse_shape %0 [[0, 1], [2]] : tensor<3x4x8xf32> into tensor<12x8xf32>
  %2 = commfuse.gemm %1, %w : (tensor<12x8xf32>, tensor<8x8xf32>) -> tensor<12x8xf32>
  return %2 : tensor<12x8xf32>
}

// CHECK-LABEL: @split_and_concat
// CHECK-NEXT: %[[ALL:.*]] = commfuse.all_gather %arg0 dim 1
// CHECK-NEXT: return %[[ALL]]
func.func @split_and_concat(%x: tensor<3x2xf32>) -> tensor<3x4xf32> {
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<3x2xf32> -> tensor<6x2xf32>
  %1 = tensor.extract_slice %0[0, 0] [3, 2] [1, 1] : tensor<6x2xf32> to tensor<3x2xf32>
  %2 = tensor.extract_slice %0[3, 0] [3, 2] [1, 1] : tensor<6x2xf32> to tensor<3x2xf32>
  %3 = tensor.concat dim(1) %1, %2 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x4xf32>
  return %3 : tensor<3x4xf32>
}

// CHECK-LABEL: @parts_out_of_order
// CHECK-NEXT: commfuse.all_gather %arg0 dim 0
func.func @parts_out_of_order(%x: tensor<3x2xf32>) -> tensor<3x4xf32> {
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<3x2xf32> -> tensor<6x2xf32>
  %1 = tensor.extract_slice %0[0, 0] [3, 2] [1, 1] : tensor<6x2xf32> to tensor<3x2xf32>
  %2 = tensor.extract_slice %0[3, 0] [3, 2] [1, 1] : tensor<6x2xf32> to tensor<3x2xf32>
  %3 = tensor.concat dim(1) %2, %1 : (tensor<3x2xf32>, tensor<3x2xf32>) -> tensor<3x4xf32>
  return %3 : tensor<3x4xf32>
}
