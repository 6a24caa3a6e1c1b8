// times.mlir explains the profile. Here each rank has a node of its own.
// RUN: sed 's/"ranks_per_node": 4/"ranks_per_node": 1, "weight_reload_share": 0/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s

!weight = tensor<6400x1280xbf16>

// The library gathers in 67 + 1638.4, and multiplies in 210. Each of two pieces is gathered in
// 67 + 819.2, multiplied in 110 and copied in 16.55. The first one's work hides behind the second
// gather.
// CHECK: all_gather_gemm fused 1899.0 unfused 1915.4
func.func @two_pieces(%x: tensor<1280x6400xbf16>, %w: !weight) -> tensor<2560x1280xbf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<1280x6400xbf16> -> tensor<2560x6400xbf16>
  %y = commfuse.gemm %all, %w : (tensor<2560x6400xbf16>, !weight) -> tensor<2560x1280xbf16>
  return %y : tensor<2560x1280xbf16>
}

// Too few rows to cut: 67 + 819.2 + 110, against 2 * (67 + 409.6) + 60 + 13.28.
// CHECK: all_gather_gemm unfused 996.2 fused 1026.5
func.func @one_piece(%x: tensor<640x6400xbf16>, %w: !weight) -> tensor<1280x1280xbf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<640x6400xbf16> -> tensor<1280x6400xbf16>
  %y = commfuse.gemm %all, %w : (tensor<1280x6400xbf16>, !weight) -> tensor<1280x1280xbf16>
  return %y : tensor<1280x1280xbf16>
}
