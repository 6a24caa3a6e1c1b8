// RUN: commfuse-opt %s --canonicalize --cse | FileCheck %s

#id = affine_map<(m, n) -> (m, n)>
#row = affine_map<(m, n) -> (n)>
#column = affine_map<(m, n) -> (m)>

// CHECK-LABEL: @groups_of_one
// CHECK-NEXT: return %arg0
func.func @groups_of_one(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = commfuse.all_gather %x dim 0 over [[0], [1]] : tensor<4xf32> -> tensor<4xf32>
  %1 = commfuse.reduce_scatter sum %0 dim 0 over [[0], [1]] : tensor<4xf32> -> tensor<4xf32>
  %2 = commfuse.all_reduce avg %1 over [[0], [1]] : tensor<4xf32>
  %3 = commfuse.all_to_all %2 split 0 concat 0 over [[0], [1]] : tensor<4xf32> -> tensor<4xf32>
  return %3 : tensor<4xf32>
}

// CHECK-LABEL: @no_elements
// CHECK-NEXT: tensor.empty() : tensor<0x8xf32>
// CHECK-NEXT: return
func.func @no_elements(%x: tensor<0x4xf32>) -> tensor<0x8xf32> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<0x4xf32> -> tensor<0x8xf32>
  return %0 : tensor<0x8xf32>
}

// CHECK-LABEL: @collectives_are_neither_merged_nor_dropped
// CHECK-COUNT-2: commfuse.all_reduce
func.func @collectives_are_neither_merged_nor_dropped(%x: tensor<4xf32>) {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<4xf32>
  %1 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<4xf32>
  return
}

// CHECK-LABEL: @fused_ops_on_one_rank
// CHECK-NEXT: %[[H:.*]] = commfuse.gemm %arg0, %arg0 :
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %[[H]], %arg0 transposed :
// CHECK-NEXT: return %[[Y]]
func.func @fused_ops_on_one_rank(%x: tensor<4x4xf16>) -> tensor<4x4xf16> {
  %0 = commfuse.all_gather_gemm %x [%x] over [[0], [1]] : (tensor<4x4xf16>, tensor<4x4xf16>) -> tensor<4x4xf16>
  %1 = commfuse.gemm_reduce_scatter sum %0, %x transposed over [[0], [1]] : (tensor<4x4xf16>, tensor<4x4xf16>) -> tensor<4x4xf16>
  return %1 : tensor<4x4xf16>
}

// CHECK-LABEL: @unused_gathered_value
// CHECK-NEXT: all_gather_gemm {{.*}} -> tensor<8x2xf16>
func.func @unused_gathered_value(%x: tensor<4x4xf16>, %w: tensor<4x2xf16>) -> tensor<8x2xf16> {
  %0:2 = commfuse.all_gather_gemm %x [%w] over [[0, 1]] : (tensor<4x4xf16>, tensor<4x2xf16>) -> (tensor<8x2xf16>, tensor<8x4xf16>)
  return %0#0 : tensor<8x2xf16>
}

// CHECK-LABEL: @transposed_weight
// CHECK-NEXT: commfuse.gemm %arg0, %arg1 transposed :
func.func @transposed_weight(%x: tensor<4x8xf32>, %w: tensor<2x8xf32>) -> tensor<4x2xf32> {
  %e = tensor.empty() : tensor<8x2xf32>
  %t = linalg.transpose ins(%w : tensor<2x8xf32>) outs(%e : tensor<8x2xf32>) permutation = [1, 0]
  %0 = commfuse.gemm %x, %t : (tensor<4x8xf32>, tensor<8x2xf32>) -> tensor<4x2xf32>
  return %0 : tensor<4x2xf32>
}

// CHECK-LABEL: @bias
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %arg0, %arg0 bias %arg1 :
// CHECK-NEXT: return %[[Y]]
func.func @bias(%x: tensor<4x4xf32>, %b: tensor<4xf32>) -> tensor<4x4xf32> {
  %0 = commfuse.gemm %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = linalg.generic {indexing_maps = [#row, #id, #id], iterator_types = ["parallel", "parallel"]}
      ins(%b, %0 : tensor<4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) {
  ^bb0(%p: f32, %q: f32, %out: f32):
    %sum = arith.addf %p, %q : f32
    linalg.yield %sum : f32
  } -> tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

// CHECK-LABEL: @a_column_is_no_bias
// CHECK-NEXT: commfuse.gemm %arg0, %arg0 :
// CHECK-NEXT: linalg.generic
func.func @a_column_is_no_bias(%x: tensor<4x4xf32>, %b: tensor<4xf32>) -> tensor<4x4xf32> {
  %0 = commfuse.gemm %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
  %1 = linalg.generic {indexing_maps = [#column, #id, #id], iterator_types = ["parallel", "parallel"]}
      ins(%b, %0 : tensor<4xf32>, tensor<4x4xf32>) outs(%x : tensor<4x4xf32>) {
  ^bb0(%p: f32, %q: f32, %out: f32):
    %sum = arith.addf %p, %q : f32
    linalg.yield %sum : f32
  } -> tensor<4x4xf32>
  return %1 : tensor<4x4xf32>
}

// CHECK-LABEL: @permutes_that_move_nothing
// CHECK: %[[ZEROS:.*]] = linalg.fill
// CHECK-NEXT: return %arg0, %arg0, %[[ZEROS]]
func.func @permutes_that_move_nothing(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) {
  %0 = commfuse.collective_permute %x from [0, 1] over [[0, 1]] : tensor<8xf32>
  %1 = commfuse.broadcast %x root 0 over [[0], [1]] : tensor<8xf32>
  %2 = commfuse.collective_permute %x from [-1, -1] over [[0, 1]] : tensor<8xf32>
  return %0, %1, %2 : tensor<8xf32>, tensor<8xf32>, tensor<8xf32>
}

// CHECK-LABEL: @equal_starts_stay_apart
// CHECK-COUNT-2: commfuse.start
func.func @equal_starts_stay_apart(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %first = commfuse.start {
    %y = commfuse.broadcast %x root 0 over [[0], [1]] : tensor<8xf32>
    commfuse.yield %y : tensor<8xf32>
  }
  %0 = commfuse.wait %first : tensor<8xf32>
  %second = commfuse.start {
    %y = commfuse.broadcast %x root 0 over [[0], [1]] : tensor<8xf32>
    commfuse.yield %y : tensor<8xf32>
  }
  %1 = commfuse.wait %second : tensor<8xf32>
  return %0, %1 : tensor<8xf32>, tensor<8xf32>
}
