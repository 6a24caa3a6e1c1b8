// fusion.mlir works out the predictions, which these measurements contradict.
// RUN: sed 's/"model_error": 0/&, "measurements": [ \
// RUN:   {"op": "all_reduce sum f32", "ranks": 4, "size": 1000, "times_us": {"library": 2, "push": 9}}, \
// RUN:   {"op": "all_reduce sum f32", "ranks": 4, "size": 2000, "times_us": {"library": 4, "push": 9}}, \
// RUN:   {"op": "all_reduce sum f32", "ranks": 4, "size": 8000, "times_us": {"library": 8, "push": 9}}, \
// RUN:   {"op": "all_gather_gemm [n = 1280, k = 6400, bf16 -> bf16]", "ranks": 4, "size": 1280, \
// RUN:    "times_us": {"sequence": 300, "kernel <m = 64, n = 64, k = 32, stages = 4, warpsM = 2, warpsN = 2>": 400}}]/' \
// RUN:   %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s

// CHECK-LABEL: @between_close_sizes: 3.0 us
// CHECK: all_reduce library 3.0
// CHECK-NEXT: why (measured)
func.func @between_close_sizes(%x: tensor<375xf32>) -> tensor<375xf32> {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : tensor<375xf32>
  return %y : tensor<375xf32>
}

// CHECK-LABEL: @between_far_sizes
// CHECK: why:
func.func @between_far_sizes(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : tensor<1000xf32>
  return %y : tensor<1000xf32>
}

// CHECK-LABEL: @gather
// CHECK: all_gather_gemm unfused 300.0 fused 400.0
// CHECK-NEXT: why (measured): fusing is measured to cost 100.0 us
!shard = tensor<320x6400xbf16>
!lhs = tensor<1280x6400xbf16>
!weight = tensor<6400x1280xbf16>
!product = tensor<1280x1280xbf16>
func.func @gather(%x: !shard, %w: !weight) -> !product {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : !shard -> !lhs
  %y = commfuse.gemm %all, %w : (!lhs, !weight) -> !product
  return %y : !product
}
