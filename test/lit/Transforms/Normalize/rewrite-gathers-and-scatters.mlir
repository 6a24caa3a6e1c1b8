// DEFINE: %{rewrite} = commfuse-opt %s --commfuse-rewrite-gathers-and-scatters
// RUN: %{rewrite}='target=a100-sxm fuse=always' --remarks-filter=commfuse 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t
// RUN: %{rewrite}=target=a100-sxm | FileCheck %s --check-prefix=AUTO
// RUN: %{rewrite}=fuse=never --remarks-filter=commfuse 2>&1 | FileCheck %s --check-prefix=NEVER --implicit-check-not=remark

// NEVER: commfuse.all_gather %arg0 dim 1

// Nothing between the two minds the order of the rows.
// CHECK-LABEL: @interleaved_mlp
// CHECK-NOT: linalg.generic
// CHECK: %[[ALL:.*]] = commfuse.all_gather {{.*}} dim 0 {{.*}} -> tensor<12x8xf16>
// CHECK-NEXT: %[[H:.*]] = commfuse.gemm %[[ALL]]
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %[[H]]
// CHECK-NEXT: commfuse.reduce_scatter sum %[[Y]] dim 0
// CHECK-NOT: linalg.generic
// WHY-DAG: all_gather_rewrite {{.*}}Choice=reordered{{.*}}2 collectives in the members' order, with 0 copies
func.func @interleaved_mlp(%x: tensor<3x2x8xf16>, %w: tensor<8x8xf16>) -> tensor<3x2x8xf16> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<3x2x8xf16> -> tensor<3x4x8xf16>
  %1 = tensor.collapse_shape %0 [[0, 1], [2]] : tensor<3x4x8xf16> into tensor<12x8xf16>
  %2 = commfuse.gemm %1, %w : (tensor<12x8xf16>, tensor<8x8xf16>) -> tensor<12x8xf16>
  %3 = commfuse.gemm %2, %w : (tensor<12x8xf16>, tensor<8x8xf16>) -> tensor<12x8xf16>
  %4 = tensor.expand_shape %3 [[0, 1], [2]] output_shape [3, 4, 8] : tensor<12x8xf16> into tensor<3x4x8xf16>
  %5 = commfuse.reduce_scatter sum %4 dim 1 over [[0, 1]] : tensor<3x4x8xf16> -> tensor<3x2x8xf16>
  return %5 : tensor<3x2x8xf16>
}

// CHECK-LABEL: @weight_as_pytorch_stores_it
// CHECK-NEXT: %[[W:.*]] = commfuse.all_gather %arg1 dim 0
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm %[[W]], %arg0 transposed {{.*}} -> tensor<6x4xf16>
// CHECK: linalg.generic {{.*}}ins(%[[Y]]
// WHY-DAG: all_gather_rewrite {{.*}}Choice=transposed
func.func @weight_as_pytorch_stores_it(%x: tensor<4x8xf16>, %w: tensor<3x8xf16>) -> tensor<4x6xf16> {
  %0 = commfuse.all_gather %w dim 0 over [[0, 1]] : tensor<3x8xf16> -> tensor<6x8xf16>
  %1 = commfuse.gemm %x, %0 transposed : (tensor<4x8xf16>, tensor<6x8xf16>) -> tensor<4x6xf16>
  return %1 : tensor<4x6xf16>
}

// The members cannot share three rows.
// CHECK-LABEL: @too_few_rows_to_reshard
// CHECK-NEXT: commfuse.all_gather %arg0 dim 1
func.func @too_few_rows_to_reshard(%x: tensor<3x4xf16>, %w: tensor<8x8xf16>) -> tensor<3x8xf16> {
  %0 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<3x4xf16> -> tensor<3x8xf16>
  %1 = commfuse.gemm %0, %w : (tensor<3x8xf16>, tensor<8x8xf16>) -> tensor<3x8xf16>
  return %1 : tensor<3x8xf16>
}

// An f32 GEMM fuses as a pipeline, but at this size only fuse=always asks for that.
// CHECK-LABEL: @nothing_to_gain
// CHECK: commfuse.all_to_all
// AUTO-LABEL: @nothing_to_gain
// AUTO-NEXT: commfuse.all_gather %arg1 dim 0
// AUTO-NEXT: commfuse.gemm %arg0
func.func @nothing_to_gain(%x: tensor<4x8xf32>, %w: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %0 = commfuse.all_gather %w dim 0 over [[0, 1]] : tensor<4x6xf32> -> tensor<8x6xf32>
  %1 = commfuse.gemm %x, %0 : (tensor<4x8xf32>, tensor<8x6xf32>) -> tensor<4x6xf32>
  return %1 : tensor<4x6xf32>
}

// CHECK-LABEL: @gathers_that_differ
// CHECK-COUNT-3: commfuse.all_gather
// CHECK-NEXT: return %0, %1, %2, %0
func.func @gathers_that_differ(%x: tensor<2x2xi32>) -> (tensor<4x2xi32>, tensor<4x2xi32>, tensor<2x4xi32>, tensor<4x2xi32>) {
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<2x2xi32> -> tensor<4x2xi32>
  %1 = commfuse.all_gather %x dim 0 over [[1, 0]] : tensor<2x2xi32> -> tensor<4x2xi32>
  %2 = commfuse.all_gather %x dim 1 over [[0, 1]] : tensor<2x2xi32> -> tensor<2x4xi32>
  %3 = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<2x2xi32> -> tensor<4x2xi32>
  return %0, %1, %2, %3 : tensor<4x2xi32>, tensor<4x2xi32>, tensor<2x4xi32>, tensor<4x2xi32>
}
