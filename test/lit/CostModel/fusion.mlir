// times.mlir explains the profile. The GEMM takes 110 us in the library. Generated, it takes one
// wave of 100 us with tiles of 128, or four of 25 * sqrt(2) with tiles of 64.
// RUN: commfuse-plan %s --target %S/Inputs/round.json | FileCheck %s
// RUN: commfuse-plan %s --target %S/Inputs/round.json --overlap never | FileCheck %s --check-prefix=SERIAL
// RUN: sed 's/"fused_start_us": 0/"fused_start_us": 200/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s --check-prefix=SLOW-START
// RUN: sed 's/"fused_start_us": 0/&, "pipeline_step_us": 30/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s --check-prefix=SLOW-STEPS
// RUN: sed 's/"l2_speedup": 1000/"l2_speedup": 3.2/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s --check-prefix=SLOW-L2
// RUN: sed 's/"model_error": 0/&.1/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s --check-prefix=MARGIN

!shard = tensor<320x6400xbf16>
!lhs = tensor<1280x6400xbf16>
!weight = tensor<6400x1280xbf16>
!product = tensor<1280x1280xbf16>

// The library gathers in 48 + 3 * 40.96. Fused, the last shard is in at 10 + 3 * (2 + 40.96), and
// its signal and a wave of small tiles follow.
// CHECK: @gather: 175.2 us, against 280.9 us
// CHECK: all_gather_gemm fused 175.2 unfused 280.9
// Each of the four waves loads 128 * 12800 bytes at 32 GB/s, in 51.2 us.
// SLOW-L2: all_gather_gemm fused 224.8
// MARGIN: all_gather_gemm fused 175.2
// SLOW-START: @gather: 280.9 us
// SLOW-START: all_gather_gemm unfused 280.9 fused 375.2
func.func @gather(%x: !shard, %w: !weight) -> !product {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : !shard -> !lhs
  %y = commfuse.gemm %all, %w : (!lhs, !weight) -> !product
  return %y : !product
}

// Unfused, the elementwise op is a kernel of 10 + 2 * 3.28 us. Fused, its instructions take 0.03.
// CHECK: @epilogue: 175.3 us, against 297.4 us
// CHECK: all_gather_gemm fused 175.3 unfused 297.4
func.func @epilogue(%x: !shard, %w: !weight) -> !product {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : !shard -> !lhs
  %p = commfuse.gemm %all, %w : (!lhs, !weight) -> !product
  %y = arith.mulf %p, %p : !product
  return %y : !product
}

// Another GEMM fits beside the library's gather, which then beats fusion.
// CHECK: @other_work: 280.9 us, against 390.9 us
// CHECK: all_gather_gemm unfused 170.9 fused 175.2
// CHECK-NEXT: other work hides 110.0 us
// SERIAL: @other_work: 285.2 us
func.func @other_work(%x: !shard, %w: !weight, %other: !lhs) -> (!product, !product) {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : !shard -> !lhs
  %y = commfuse.gemm %all, %w : (!lhs, !weight) -> !product
  %z = commfuse.gemm %other, %w : (!lhs, !weight) -> !product
  return %y, %z : !product, !product
}

// With one wave, nothing overlaps in the kernel: 10 + 100 + 3 * 16.38 + 3 * 2 + 1, and 10 + 5 * 0.82 to collect.
// Two chunks take 10 + 2 * 50, and 16.38 to load the weight again. The last block of rows leaves in
// 2 + 8.19, and its signal and the same collection follow.
// CHECK: @scatter: 151.7 us
// CHECK: gemm_reduce_scatter fused 151.7 unfused 158.7
// CHECK-NEXT: a pipeline of 2 chunks over copy engines
// MARGIN: gemm_reduce_scatter unfused 158.7 fused 151.7
// MARGIN-NEXT: within the model's error of 10%{{.*}}tuning may still fuse it
// That pipeline has 10 steps.
// SLOW-STEPS: gemm_reduce_scatter unfused 158.7 fused 180.2
func.func @scatter(%x: !lhs, %w: !weight) -> tensor<320x1280xbf16> {
  %p = commfuse.gemm %x, %w : (!lhs, !weight) -> !product
  %y = commfuse.reduce_scatter sum %p dim 0 over [[0, 1, 2, 3]] : !product -> tensor<320x1280xbf16>
  return %y : tensor<320x1280xbf16>
}
