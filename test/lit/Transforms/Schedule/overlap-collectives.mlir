// RUN: commfuse-opt %s --commfuse-overlap-collectives | FileCheck %s
// RUN: commfuse-opt %s --commfuse-overlap-collectives=memory=1000000 | FileCheck %s --check-prefix=SERIAL
// RUN: commfuse-opt %s --commfuse-overlap-collectives=target=host | FileCheck %s --check-prefix=SERIAL
// RUN: commfuse-opt %s --commfuse-overlap-collectives | commfuse-opt --commfuse-overlap-collectives=overlap=never | FileCheck %s --check-prefix=SERIAL

// SERIAL-LABEL: @prefetch
// SERIAL-NOT: commfuse.start

!part = tensor<4096x8192xbf16>
!whole = tensor<8192x8192xbf16>

// The cast and the gather of the second weight move above the first GEMM.
// CHECK-LABEL: @prefetch
// CHECK-NEXT: linalg.copy
// CHECK-NEXT: %[[TOKEN:.*]] = commfuse.start
// CHECK: }
// CHECK-NEXT: commfuse.gemm %arg0, %arg0
// CHECK-NEXT: commfuse.wait %[[TOKEN]]
// CHECK-NEXT: commfuse.gemm
func.func @prefetch(%x: !whole, %w: tensor<4096x8192xf32>, %room: !part) -> !whole {
  %0 = commfuse.gemm %x, %x : (!whole, !whole) -> !whole
  %narrow = linalg.copy ins(%w : tensor<4096x8192xf32>) outs(%room : !part) -> !part
  %full = commfuse.all_gather %narrow dim 0 over [[0, 1]] : !part -> !whole
  %1 = commfuse.gemm %0, %full : (!whole, !whole) -> !whole
  return %1 : !whole
}

// The weight gradient moves between the start and the first use.
// CHECK-LABEL: @later_work
// CHECK-NEXT: commfuse.start
// CHECK: }
// CHECK-NEXT: commfuse.gemm %arg0, %arg0 transposed
// CHECK-NEXT: commfuse.wait
// CHECK-NEXT: commfuse.gemm
func.func @later_work(%x: !whole) -> (!whole, !whole) {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] : !whole
  %1 = commfuse.gemm %0, %x : (!whole, !whole) -> !whole
  %2 = commfuse.gemm %x, %x transposed : (!whole, !whole) -> !whole
  return %1, %2 : !whole, !whole
}

// CHECK-LABEL: @chain
// CHECK-NOT: commfuse.start
func.func @chain(%x: !whole) -> !whole {
  %0 = commfuse.gemm %x, %x : (!whole, !whole) -> !whole
  %1 = commfuse.all_reduce sum %0 over [[0, 1]] : !whole
  %2 = commfuse.gemm %1, %x : (!whole, !whole) -> !whole
  return %2 : !whole
}

// Nothing is in flight across an op that communicates.
// CHECK-LABEL: @fused_op_between
// CHECK-NOT: commfuse.start
func.func @fused_op_between(%x: !whole, %p: !part) -> (!whole, !whole) {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] : !whole
  %1 = commfuse.all_gather_gemm %p [%x] over [[0, 1]] tile <m = 128, n = 128, k = 32, stages = 4, warpsM = 2, warpsN = 2> : (!part, !whole) -> !whole
  return %0, %1 : !whole, !whole
}
