// RUN: commfuse-opt %s --split-input-file --commfuse-optimize='fuse=always gemm=generated' --commfuse-lower=gpu --convert-tile-to-nvvm | FileCheck %s

!shard = tensor<8x64xbf16>
!all = tensor<16x64xbf16>
!weight = tensor<64x128xbf16>
!product = tensor<16x128xbf16>

// One tile holds the same columns of both products, and SiLU takes one exponential and no division.
// CHECK-LABEL: llvm.func @all_gather_gemm_{{.*}}_paired_
// CHECK: ex2.approx
// CHECK-NOT: llvm.fdiv
// CHECK: llvm.return
func.func @swiglu(%x: !shard, %v: !weight, %w: !weight) -> !product {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : !shard -> !all
  %gate = commfuse.gemm %all, %v : (!all, !weight) -> !product
  %up = commfuse.gemm %all, %w : (!all, !weight) -> !product
  %one = arith.constant dense<1.0> : !product
  %minus = arith.negf %gate : !product
  %power = math.exp %minus : !product
  %divisor = arith.addf %one, %power : !product
  %silu = arith.divf %gate, %divisor : !product
  %y = arith.mulf %silu, %up : !product
  return %y : !product
}

// -----

!shard = tensor<8x64xbf16>
!all = tensor<16x64xbf16>
!weight = tensor<64x128xbf16>
!product = tensor<16x128xbf16>

// CHECK-LABEL: llvm.func @all_gather_gemm_
// CHECK-NOT: _paired_
func.func @a_product_is_needed(%x: !shard, %v: !weight, %w: !weight) -> (!product, !product) {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : !shard -> !all
  %gate = commfuse.gemm %all, %v : (!all, !weight) -> !product
  %up = commfuse.gemm %all, %w : (!all, !weight) -> !product
  %y = arith.mulf %gate, %up : !product
  return %y, %up : !product, !product
}
