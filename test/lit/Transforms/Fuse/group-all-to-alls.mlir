// RUN: commfuse-opt %s --commfuse-group-all-to-alls=strategy=all | FileCheck %s --check-prefixes=CHECK,ALL
// RUN: commfuse-opt %s --commfuse-group-all-to-alls=strategy=by-dim | FileCheck %s --check-prefixes=CHECK,DIM
// RUN: commfuse-opt %s --commfuse-group-all-to-alls=strategy=threshold | FileCheck %s --check-prefixes=CHECK,SMALL
// RUN: commfuse-opt %s --commfuse-group-all-to-alls=strategy=all --commfuse-group-all-to-alls=fuse=never | FileCheck %s --check-prefix=NEVER

!narrow = tensor<8x4xf32>
!wide = tensor<8x16xf32>
// Exactly the default threshold.
!long = tensor<4096x4xf32>
!counts = tensor<4xi32>

// CHECK-LABEL: @strategies
// ALL-NEXT: all_to_all_v [(%arg0, %arg3) <exact "{{.*}}group-all-to-alls.mlir:{{.*}}">, (%arg1) <split 0 concat 0>, (%arg2) <split 0 concat 0>] {{.*}} peer
// ALL-NEXT: return
// DIM-NEXT: all_to_all_v [(%arg0, %arg3) <exact "{{[^"]*}}">, (%arg2) <split 0 concat 0>] over
// DIM-NEXT: all_to_all %arg1
// SMALL-NEXT: all_to_all_v [(%arg0, %arg3) <exact "{{[^"]*}}">, (%arg1) <split 0 concat 0>] over
// SMALL-NEXT: all_to_all %arg2
// NEVER-LABEL: @strategies
// NEVER-COUNT-3: all_to_all_v [({{[^)]*}}) <{{[^>]*}}>] over {{..}}0, 1, 2, 3]] :
// NEVER-NEXT: return
func.func @strategies(%a: !narrow, %b: !wide, %c: !long, %n: !counts) -> (!narrow, !wide, !long) {
  %0:2 = commfuse.all_to_all_v [(%a, %n) <exact>] over [[0, 1, 2, 3]] : (!narrow, !counts) -> (!narrow, !counts)
  %1 = commfuse.all_to_all %b split 0 concat 0 over [[0, 1, 2, 3]] : !wide -> !wide
  %2 = commfuse.all_to_all %c split 0 concat 0 over [[0, 1, 2, 3]] : !long -> !long
  return %0#0, %1, %2 : !narrow, !wide, !long
}

// As in PyTorch's loop over tables, the first result is used before the second input is made.
// CHECK-LABEL: @other_work_moves_aside
// CHECK-NEXT: %[[SUM:.*]] = commfuse.all_reduce
// CHECK-NEXT: %[[ROOT:.*]] = math.sqrt %[[SUM]]
// CHECK-NEXT: %[[BOTH:.*]]:2 = commfuse.all_to_all_v [(%arg0) <split 0 concat 0>, (%[[ROOT]]) <split 0 concat 0>]
// CHECK-NEXT: math.exp %[[BOTH]]#0
func.func @other_work_moves_aside(%a: !narrow, %b: !narrow) -> (!narrow, !narrow) {
  %0 = commfuse.all_to_all %a split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  %1 = math.exp %0 : !narrow
  %2 = commfuse.all_reduce sum %b over [[0, 1, 2, 3]] : !narrow
  %3 = math.sqrt %2 : !narrow
  %4 = commfuse.all_to_all %3 split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  return %1, %4 : !narrow, !narrow
}

// CHECK-LABEL: @two_rounds
// CHECK-NEXT: %[[FIRST:.*]]:2 = commfuse.all_to_all_v [(%arg0) <split 0 concat 0>, (%arg1) <split 0 concat 0>]
// CHECK-NEXT: all_to_all_v [(%[[FIRST]]#0) <split 0 concat 0>, (%[[FIRST]]#1) <split 0 concat 0>]
// CHECK-NEXT: return
func.func @two_rounds(%a: !narrow, %b: !narrow) -> (!narrow, !narrow) {
  %0 = commfuse.all_to_all %a split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  %1 = commfuse.all_to_all %0 split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  %2 = commfuse.all_to_all %b split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  %3 = commfuse.all_to_all %2 split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  return %1, %3 : !narrow, !narrow
}

// CHECK-LABEL: @kept_apart
// CHECK-NOT: all_to_all_v
// CHECK: return
func.func @kept_apart(%a: !narrow, %n: tensor<8xi32>, %r: tensor<f32>) {
  %0 = commfuse.all_to_all %a split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  %1 = commfuse.all_to_all %a split 0 concat 0 over [[1, 0, 2, 3]] : !narrow -> !narrow
  %2 = commfuse.embedding_update [(%a, %n, %n, %a) <sum>] rate %r over [[0, 1, 2, 3]]
      : (!narrow, tensor<8xi32>, tensor<8xi32>, !narrow, tensor<f32>) -> !narrow
  %3 = commfuse.all_to_all %a split 0 concat 0 over [[0, 1, 2, 3]] : !narrow -> !narrow
  return
}
