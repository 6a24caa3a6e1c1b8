// RUN: commfuse-opt %s --convert-sched-to-llvm | FileCheck %s

// CHECK: (%[[CALLEE:.*]]: !llvm.ptr, %[[CONTEXT:.*]]: !llvm.ptr, %{{.*}}: !llvm.ptr, %{{.*}}: i64) -> i32
// CHECK: %[[STATUS:.*]] = llvm.call %[[CALLEE]](%[[CONTEXT]],
// CHECK: cf.cond_br %{{.*}}, ^bb1, ^bb2(%[[STATUS]] : i32)
// CHECK: ^bb2(%[[FAILURE:.*]]: i32):
// CHECK-NEXT: return %[[FAILURE]]
func.func @f(%a: memref<4xf32>, %b: memref<4xf32>) {
  sched.execute @copy ins(%a : memref<4xf32>) outs(%b : memref<4xf32>)
  return
}

// An alternative works out each step's operands, and calls the runtime for the step.
// CHECK: func.func @commfuse_schedule{{.*}}(%[[STEP:[a-z0-9]*]]: !llvm.ptr,
// CHECK: llvm.call %[[STEP]](
// CHECK-NOT: sched.
sched.schedule @copy(%from: memref<4xf32>, %to: memref<4xf32>) attributes {label = "copy"} {
  sched.alternative "library" {
    %bytes = arith.constant 16 : index
    %0 = sched.address %from : memref<4xf32>
    %1 = sched.address %to : memref<4xf32>
    sched.copy %0 to %1 bytes %bytes
  }
}
