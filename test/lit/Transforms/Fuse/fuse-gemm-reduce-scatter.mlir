// RUN: commfuse-opt %s --split-input-file --commfuse-fuse-gemm-reduce-scatter='target=a100-sxm fuse=always' --remarks-filter=commfuse 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t

!m = tensor<8x8xf16>

// CHECK-LABEL: @fused
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm_reduce_scatter avg %arg0, %arg0 transposed bias %arg1 over {{\[}}[1, 0]] tile
// CHECK-NEXT: return %[[Y]]
// WHY: [Passed] gemm_reduce_scatter {{.*}}Choice=fused
func.func @fused(%x: tensor<8x8xf16>, %b: tensor<8xf16>) -> tensor<4x8xf16> {
  %0 = commfuse.gemm %x, %x transposed bias %b : (tensor<8x8xf16>, tensor<8x8xf16>, tensor<8xf16>) -> tensor<8x8xf16>
  %1 = commfuse.reduce_scatter avg %0 dim 0 over [[1, 0]] : tensor<8x8xf16> -> tensor<4x8xf16>
  return %1 : tensor<4x8xf16>
}

// The term with the bias goes first.
// CHECK-LABEL: @sum
// CHECK-NEXT: %[[Y:.*]] = commfuse.gemm_reduce_scatter sum %arg1, %arg0 bias %arg2 plus %arg0, %arg1 plus %arg1, %arg1 over
// CHECK-NEXT: return %[[Y]]
// WHY: [Passed] gemm_reduce_scatter {{.*}}Choice=fused
func.func @sum(%x: !m, %z: !m, %b: tensor<8xf16>) -> tensor<4x8xf16> {
  %p = commfuse.gemm %x, %z : (!m, !m) -> !m
  %q = commfuse.gemm %z, %x bias %b : (!m, !m, tensor<8xf16>) -> !m
  %r = commfuse.gemm %z, %z : (!m, !m) -> !m
  %0 = linalg.add ins(%p, %q : !m, !m) outs(%p : !m) -> !m
  %1 = arith.addf %0, %r : !m
  %2 = commfuse.reduce_scatter sum %1 dim 0 over [[0, 1]] : !m -> tensor<4x8xf16>
  return %2 : tensor<4x8xf16>
}

// CHECK-NOT: gemm_reduce_scatter
func.func @declined_sums(%x: !m) {
  %p = commfuse.gemm %x, %x : (!m, !m) -> !m
  %twice = arith.addf %p, %p : !m
  // WHY: [Missed] {{.*}}the sum has one product twice
  %0 = commfuse.reduce_scatter sum %twice dim 0 over [[0, 1]] : !m -> tensor<4x8xf16>
  %q = commfuse.gemm %x, %x : (!m, !m) -> !m
  %r = commfuse.gemm %x, %x transposed : (!m, !m) -> !m
  %mixed = arith.addf %q, %r : !m
  // WHY: [Missed] {{.*}}only some of the summed GEMMs have a transposed weight
  %1 = commfuse.reduce_scatter sum %mixed dim 0 over [[0, 1]] : !m -> tensor<4x8xf16>
  return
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

// CHECK-LABEL: @two_nodes
// CHECK-NEXT: commfuse.gemm_reduce_scatter sum %arg0, %arg0 over {{.*}}8]] using [<sequence>] :
// WHY: [Passed] {{.*}}the library's sequence; a group spans nodes
func.func @two_nodes(%x: tensor<9x9xf16>) -> tensor<1x9xf16> {
  %0 = commfuse.gemm %x, %x : (tensor<9x9xf16>, tensor<9x9xf16>) -> tensor<9x9xf16>
  %1 = commfuse.reduce_scatter sum %0 dim 0 over [[0, 1, 2, 3, 4, 5, 6, 7, 8]] : tensor<9x9xf16> -> tensor<1x9xf16>
  return %1 : tensor<1x9xf16>
}
