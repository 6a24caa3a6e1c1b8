// RUN: commfuse-opt %s --commfuse-rotate-loops | FileCheck %s

!t = tensor<8xf32>

// Both ops stay between each start and its wait.
// CHECK-LABEL: @constant_trips
// CHECK: %[[FIRST:.*]] = commfuse.start
// CHECK: %[[BEFORE:.*]] = math.exp %arg0
// CHECK-NEXT: %[[HELD:.*]] = commfuse.wait %[[FIRST]]
// CHECK-NEXT: %[[R:.*]]:2 = scf.for {{.*}} to %c2{{.*}} = %[[BEFORE]], {{.*}} = %[[HELD]])
// CHECK-NEXT: %[[NEXT:.*]] = commfuse.start
// CHECK: %[[AFTER:.*]] = arith.addf
// CHECK: math.exp %[[AFTER]]
// CHECK-NEXT: commfuse.wait %[[NEXT]]
// CHECK-NEXT: scf.yield
// CHECK: %[[LAST:.*]] = commfuse.start
// CHECK: arith.addf %[[R]]#0, %[[R]]#1
// CHECK-NEXT: commfuse.wait %[[LAST]]
func.func @constant_trips(%x: !t) -> (!t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = arith.constant 3 : index
  %first = commfuse.start {
    %y = commfuse.collective_permute %x from [1, 0] over [[0, 1]] : !t
    commfuse.yield %y : !t
  }
  %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%token = %first, %sum = %x) -> (!commfuse.token, !t) {
    %before = math.exp %sum : !t
    %held = commfuse.wait %token : !t
    %next = commfuse.start {
      %y = commfuse.collective_permute %held from [1, 0] over [[0, 1]] : !t
      commfuse.yield %y : !t
    }
    %after = arith.addf %before, %held : !t
    scf.yield %next, %after : !commfuse.token, !t
  }
  %last = commfuse.wait %r#0 : !t
  return %last, %r#1 : !t, !t
}

// CHECK-LABEL: @unknown_trips
// CHECK: %[[HELD:.*]] = commfuse.wait
// CHECK-NEXT: %[[R:.*]]:2 = scf.for {{.*}} iter_args(%{{.*}} = %[[HELD]],
// CHECK-NEXT: math.exp
// CHECK-NEXT: %[[NEXT:.*]] = commfuse.start
// CHECK: arith.addf
// CHECK-NEXT: commfuse.wait %[[NEXT]]
// CHECK: return %[[R]]#0, %[[R]]#1
func.func @unknown_trips(%x: !t, %n: index) -> (!t, !t) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = commfuse.start {
    %y = commfuse.collective_permute %x from [1, 0] over [[0, 1]] : !t
    commfuse.yield %y : !t
  }
  %r:2 = scf.for %i = %c0 to %n step %c1 iter_args(%token = %first, %sum = %x) -> (!commfuse.token, !t) {
    %before = math.exp %sum : !t
    %held = commfuse.wait %token : !t
    %next = commfuse.start {
      %y = commfuse.collective_permute %held from [1, 0] over [[0, 1]] : !t
      commfuse.yield %y : !t
    }
    %after = arith.addf %before, %held : !t
    scf.yield %next, %after : !commfuse.token, !t
  }
  %last = commfuse.wait %r#0 : !t
  return %last, %r#1 : !t, !t
}
