// RUN: commfuse-opt %s --commfuse-optimize=lookup-order=before-dist | FileCheck %s --check-prefixes=CHECK,BEFORE
// RUN: commfuse-opt %s --commfuse-optimize=lookup-order=after-dist | FileCheck %s --check-prefixes=CHECK,AFTER
// RUN: commfuse-plan %s --lookup-order before-dist | FileCheck %s --check-prefix=WHY

!table = tensor<8x4xf32>
!ids = tensor<8xi32>
!all = tensor<5x8xi32>

// CHECK-LABEL: @train
// CHECK: scf.for %[[I:[a-z0-9]*]] = %c1{{.*}} to %c4
// CHECK: %[[NEXT:.*]] = arith.addi %[[I]]
// CHECK: tensor.extract_slice %arg2[%[[NEXT]], 0]
// AFTER: %[[IDS:.*]] = commfuse.start
// AFTER-NEXT: all_to_all_v {{.*}} <padded>
// CHECK: %[[ROWS:.*]] = commfuse.start
// CHECK-NEXT: embedding_lookup
// CHECK-NEXT: all_to_all_v {{.*}} <split 0 concat 0>
// BEFORE: %[[IDS:.*]] = commfuse.start
// BEFORE-NEXT: all_to_all_v {{.*}} <padded>
// CHECK-NOT: commfuse.wait
// CHECK: arith.subf
// CHECK: commfuse.wait %[[ROWS]]
// CHECK: arith.mulf
// CHECK: commfuse.wait %[[IDS]]
// CHECK-NEXT: embedding_update
// CHECK-NOT: arith.subf
// CHECK: scf.yield
// The last trip fetches nothing, and both steps of the optimizer follow.
// CHECK-NOT: <padded>
// CHECK-COUNT-2: arith.subf
// CHECK-NOT: <padded>
// CHECK: return
// WHY: @train
// WHY: lookup-order was given; 1 optimizer op(s) can wait
func.func @train(%table: !table, %weight: !table, %all: !all, %n: tensor<2x4xi32>, %r: tensor<f32>) -> (!table, !table) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %last:2 = scf.for %i = %c0 to %c5 step %c1 iter_args(%t = %table, %w = %weight) -> (!table, !table) {
    %own = tensor.extract_slice %all[%i, 0] [1, 8] [1, 1] : !all to !ids
    %in:2 = commfuse.all_to_all_v [(%own, %n) <padded>] over [[0, 1]] : (!ids, tensor<2x4xi32>) -> (!ids, tensor<2x4xi32>)
    %lengths = tensor.collapse_shape %in#1 [[0, 1]] : tensor<2x4xi32> into !ids
    %p = commfuse.embedding_lookup [(%t, %in#0, %lengths) <sum>] over [[0, 1]] : (!table, !ids, !ids) -> !table
    %y = commfuse.all_to_all %p split 0 concat 0 over [[0, 1]] : !table -> !table
    %g = arith.mulf %y, %w : !table
    %t2 = commfuse.embedding_update [(%t, %in#0, %lengths, %g) <sum>] rate %r over [[0, 1]] : (!table, !ids, !ids, !table, tensor<f32>) -> !table
    %w2 = arith.subf %w, %g : !table
    scf.yield %t2, %w2 : !table, !table
  }
  return %last#0, %last#1 : !table, !table
}

// CHECK-LABEL: @dense_optimizer_owns_the_table
// CHECK: scf.for
// CHECK: commfuse.wait
// CHECK: %[[NEW:[0-9]*]] = linalg.generic
// CHECK: scf.yield %[[NEW]]
// WHY: @dense_optimizer_owns_the_table
// WHY: 0 optimizer op(s) can wait
func.func @dense_optimizer_owns_the_table(%table: !table, %ids: !ids) -> !table {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %last = scf.for %i = %c0 to %c5 step %c1 iter_args(%t = %table) -> !table {
    %in = commfuse.all_to_all %ids split 0 concat 0 over [[0, 1]] : !ids -> !ids
    %p = commfuse.embedding_lookup [(%t, %in, %ids) <sum>] over [[0, 1]] : (!table, !ids, !ids) -> !table
    %t2 = arith.subf %t, %p : !table
    scf.yield %t2 : !table
  }
  return %last : !table
}

// CHECK-LABEL: @lookup_after_a_write
// CHECK-NOT: commfuse.start
// WHY: @lookup_after_a_write
// WHY: the lookup cannot move above commfuse.embedding_update at {{.*}}, which writes embedding tables
func.func @lookup_after_a_write(%table: !table, %ids: !ids, %r: tensor<f32>) -> !table {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %last = scf.for %i = %c0 to %c5 step %c1 iter_args(%t = %table) -> !table {
    %in = commfuse.all_to_all %ids split 0 concat 0 over [[0, 1]] : !ids -> !ids
    %t2 = commfuse.embedding_update [(%t, %in, %ids, %t) <sum>] rate %r over [[0, 1]] : (!table, !ids, !ids, !table, tensor<f32>) -> !table
    %p = commfuse.embedding_lookup [(%t2, %in, %ids) <sum>] over [[0, 1]] : (!table, !ids, !ids) -> !table
    scf.yield %p : !table
  }
  return %last : !table
}

// CHECK-LABEL: @ids_from_the_trip_before
// CHECK-NOT: commfuse.start
// WHY: @ids_from_the_trip_before
// WHY: the input of commfuse.all_to_all at {{.*}} depends on the trip before
func.func @ids_from_the_trip_before(%table: !table, %ids: !ids) -> !table {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %last:2 = scf.for %i = %c0 to %c5 step %c1 iter_args(%own = %ids, %old = %table) -> (!ids, !table) {
    %in = commfuse.all_to_all %own split 0 concat 0 over [[0, 1]] : !ids -> !ids
    %p = commfuse.embedding_lookup [(%table, %in, %ids) <sum>] over [[0, 1]] : (!table, !ids, !ids) -> !table
    scf.yield %in, %p : !ids, !table
  }
  return %last#1 : !table
}
