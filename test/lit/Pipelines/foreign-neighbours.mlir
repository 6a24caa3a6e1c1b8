// RUN: commfuse-opt %s --commfuse-fuse-all-gather-gemm=fuse=always --commfuse-overlap-collectives --convert-commfuse-to-sched -o /dev/null
// RUN: commfuse-opt %s --commfuse-fuse-all-gather-gemm=fuse=always | FileCheck %s

!shard = tensor<64x128xbf16>
!t = tensor<128x128xbf16>
!c = tensor<8xcomplex<f32>>

func.func private @declared(!t) -> !t

// CHECK-LABEL: @complex
// CHECK-NEXT: commfuse.all_gather_gemm
func.func @complex(%x: !shard, %w: !t, %z: !c) -> (!t, !c) {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : !shard -> !t
  %y = commfuse.gemm %all, %w : (!t, !t) -> !t
  %copy = linalg.copy ins(%z : !c) outs(%z : !c) -> !c
  %called = func.call @declared(%y) : (!t) -> !t
  return %called, %copy : !t, !c
}

// CHECK-LABEL: @blocks
// CHECK-NEXT: commfuse.all_gather %
// CHECK: commfuse.gemm
func.func @blocks(%x: !shard, %w: !t) -> !t {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : !shard -> !t
  cf.br ^next
^next:
  %y = commfuse.gemm %all, %w : (!t, !t) -> !t
  return %y : !t
}
