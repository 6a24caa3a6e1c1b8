// RUN: commfuse-opt %s --convert-commfuse-to-llvm | FileCheck %s

// CHECK: (%[[CALLEE:.*]]: !llvm.ptr, %[[CONTEXT:.*]]: !llvm.ptr, %{{.*}}: !llvm.ptr, %{{.*}}: i64) -> i32
// CHECK: %[[STATUS:.*]] = llvm.call %[[CALLEE]](%[[CONTEXT]],
// CHECK: cf.cond_br %{{.*}}, ^bb1, ^bb2(%[[STATUS]] : i32)
// CHECK: ^bb2(%[[FAILURE:.*]]: i32):
// CHECK-NEXT: return %[[FAILURE]]
func.func @f(%a: memref<8xf32>, %b: memref<8xf32>) {
  commfuse.launch copy ins(%a : memref<8xf32>) outs(%b : memref<8xf32>) {chunk = tensor<8xf32>}
  return
}
