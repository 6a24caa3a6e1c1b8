// RUN: commfuse-opt %s --split-input-file --commfuse-fuse-gemm-reduce-scatter='target=a100-sxm fuse=always' --remarks-filter=commfuse 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t

// CHECK-LABEL: @fused
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm_reduce_scatter avg %arg0, %arg0 transposed bias %arg1 over {{\[}}[1, 0]] tile
// CHECK-NEXT: return %[[Y]]
// CHECK-NOT: gemm_reduce_scatter
// WHY: [Passed] gemm_reduce_scatter {{.*}}Choice=fused
func.func @fused(%x: tensor<8x8xf16>, %b: tensor<8xf16>) -> tensor<4x8xf16> {
  %0 = commfuse.gemm %x, %x transposed bias %b : (tensor<8x8xf16>, tensor<8x8xf16>, tensor<8xf16>) -> tensor<8x8xf16>
  %1 = commfuse.reduce_scatter avg %0 dim 0 over [[1, 0]] : tensor<8x8xf16> -> tensor<4x8xf16>
  return %1 : tensor<4x8xf16>
}

func.func @declined(%x: tensor<8x8xf16>) -> tensor<8x8xf16> {
  // WHY: [Missed] {{.*}}it is an argument
  %0 = commfuse.reduce_scatter sum %x dim 0 over [[0, 1]] : tensor<8x8xf16> -> tensor<4x8xf16>
  %p = commfuse.gemm %x, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // WHY: [Missed] {{.*}}it scatters the GEMM's columns
  %1 = commfuse.reduce_scatter sum %p dim 1 over [[0, 1]] : tensor<8x8xf16> -> tensor<8x4xf16>
  %q = commfuse.gemm %x, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // WHY: [Missed] {{.*}}the whole product is also needed, by func.return
  %2 = commfuse.reduce_scatter sum %q dim 0 over [[0, 1]] : tensor<8x8xf16> -> tensor<4x8xf16>
  return %q : tensor<8x8xf16>
}

// -----

// WHY: [Missed] {{.*}}a group spans nodes, as a100-sxm has 8 ranks on each
func.func @two_nodes(%x: tensor<9x9xf16>) -> tensor<1x9xf16> {
  %0 = commfuse.gemm %x, %x : (tensor<9x9xf16>, tensor<9x9xf16>) -> tensor<9x9xf16>
  %1 = commfuse.reduce_scatter sum %0 dim 0 over [[0, 1, 2, 3, 4, 5, 6, 7, 8]] : tensor<9x9xf16> -> tensor<1x9xf16>
  return %1 : tensor<1x9xf16>
}
