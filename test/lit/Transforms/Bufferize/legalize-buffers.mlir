// RUN: commfuse-opt %s --commfuse-legalize-buffers | FileCheck %s

// CHECK-LABEL: @misaligned_operand
// CHECK-DAG: %[[ODD:.*]] = memref.subview %arg0[1]
// CHECK-DAG: %[[EVEN:.*]] = memref.subview %arg0[8]
// CHECK: %[[STAGED:.*]] = memref.alloc
// CHECK: linalg.copy ins(%[[ODD]] {{.*}} outs(%[[STAGED]]
// CHECK: sched.execute @copy ins(%[[STAGED]] {{.*}} outs(%[[EVEN]]
func.func @misaligned_operand(%x: memref<16xf32>) {
  %odd = memref.subview %x[1] [4] [1] : memref<16xf32> to memref<4xf32, strided<[1], offset: 1>>
  %even = memref.subview %x[8] [4] [1] : memref<16xf32> to memref<4xf32, strided<[1], offset: 8>>
  sched.execute @copy ins(%odd : memref<4xf32, strided<[1], offset: 1>>) outs(%even : memref<4xf32, strided<[1], offset: 8>>)
  return
}

// CHECK-LABEL: @carried_buffer
// CHECK: %[[HOME:.*]] = memref.alloc
// CHECK: linalg.copy ins(%arg0 {{.*}} outs(%[[HOME]]
// CHECK: %[[SPARE:.*]] = memref.alloc
// CHECK: scf.for {{.*}} iter_args(%[[LAST:.*]] = %[[HOME]], %[[NEXT:.*]] = %[[SPARE]])
// CHECK-NEXT: sched.execute @copy ins(%[[LAST]] {{.*}} outs(%[[NEXT]]
// CHECK-NEXT: scf.yield %[[NEXT]], %[[LAST]]
func.func @carried_buffer(%x: memref<4xf32>, %n: index) {
  %0 = scf.for %i = %n to %n step %n iter_args(%last = %x) -> memref<4xf32> {
    %next = memref.alloc() : memref<4xf32>
    sched.execute @copy ins(%last : memref<4xf32>) outs(%next : memref<4xf32>)
    scf.yield %next : memref<4xf32>
  }
  return
}

// CHECK-LABEL: @carried_view
// CHECK: %[[HOME:.*]] = memref.alloc
// CHECK: scf.for {{.*}} iter_args(%[[CARRIED:.*]] = %[[HOME]])
// CHECK: %[[NEXT:.*]] = memref.collapse_shape
// CHECK: linalg.copy ins(%[[NEXT]] {{.*}} outs(%[[HOME]]
// CHECK: scf.yield %[[CARRIED]]
func.func @carried_view(%x: memref<4xf32>, %n: index) {
  %0 = scf.for %i = %n to %n step %n iter_args(%last = %x) -> memref<4xf32> {
    %next = memref.alloc() : memref<2x2xf32>
    sched.execute @copy ins(%last : memref<4xf32>) outs(%next : memref<2x2xf32>)
    %flat = memref.collapse_shape %next [[0, 1]] : memref<2x2xf32> into memref<4xf32>
    scf.yield %flat : memref<4xf32>
  }
  return
}

sched.schedule @copy(%from: memref<4xf32>, %to: memref<4xf32>) attributes {label = "copy"} {
  sched.alternative "library" {
    %0 = sched.member
  }
}
