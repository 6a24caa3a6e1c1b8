// RUN: commfuse-opt %s --commfuse-rewrite-gathers-and-scatters=fuse=always --commfuse-rewrite-all-reduces=fuse=always | FileCheck %s

!h = tensor<64x64xf16>
!b = tensor<64x64xbf16>
!part = tensor<32x64xf16>

// CHECK-LABEL: @all_reduces
// CHECK-NEXT: commfuse.all_reduce_many sum %arg0, %arg1
// CHECK-NEXT: linalg.add
func.func @all_reduces(%a: !b, %b: !b) -> !b {
  %0 = commfuse.all_reduce sum %a over [[0, 1]] : !b
  %1 = commfuse.all_reduce sum %b over [[0, 1]] : !b
  %2 = linalg.add ins(%0, %1 : !b, !b) outs(%a : !b) -> !b
  return %2 : !b
}

// CHECK-LABEL: @products_in_bf16
// CHECK: %[[SUM:.*]] = linalg.add
// CHECK-NEXT: commfuse.all_reduce sum %[[SUM]]
func.func @products_in_bf16(%a: !b, %b: !b) -> !b {
  %p = commfuse.gemm %a, %b : (!b, !b) -> !b
  %q = commfuse.gemm %b, %a : (!b, !b) -> !b
  %0 = commfuse.all_reduce sum %p over [[0, 1]] : !b
  %1 = commfuse.all_reduce sum %q over [[0, 1]] : !b
  %2 = linalg.add ins(%0, %1 : !b, !b) outs(%a : !b) -> !b
  return %2 : !b
}

// CHECK-LABEL: @products_in_f16
// CHECK-COUNT-2: commfuse.reduce_scatter
// CHECK-NEXT: linalg.add
func.func @products_in_f16(%a: !h, %b: !h, %init: !part) -> !part {
  %p = commfuse.gemm %a, %b : (!h, !h) -> !h
  %q = commfuse.gemm %b, %a : (!h, !h) -> !h
  %0 = commfuse.reduce_scatter sum %p dim 0 over [[0, 1]] : !h -> !part
  %1 = commfuse.reduce_scatter sum %q dim 0 over [[0, 1]] : !h -> !part
  %2 = linalg.add ins(%0, %1 : !part, !part) outs(%init : !part) -> !part
  return %2 : !part
}
