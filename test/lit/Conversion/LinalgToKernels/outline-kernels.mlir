// RUN: commfuse-opt %s --split-input-file --verify-diagnostics --commfuse-outline-kernels | FileCheck %s

// CHECK-LABEL: @f
// CHECK: sched.execute @[[FILL:[a-z_0-9]*]] in_place ins(%arg0
// CHECK: sched.execute @[[FILL]] in_place ins(%arg1
// CHECK: sched.execute @copy{{.*}} ins(%arg0
// CHECK-DAG: sched.dispatch <symbol = "map_1", blocks = 1, threads = 75>
// CHECK-DAG: sched.copy
// CHECK-DAG: gpu.func @map_1
// CHECK-NOT: gpu.func
func.func @f(%x: memref<3x100xf32>, %y: memref<3x100xf32>) {
  %one = arith.constant 1.0 : f32
  linalg.fill ins(%one : f32) outs(%x : memref<3x100xf32>)
  linalg.fill ins(%one : f32) outs(%y : memref<3x100xf32>)
  linalg.copy ins(%x : memref<3x100xf32>) outs(%y : memref<3x100xf32>)
  return
}

// -----

func.func @host_read(%x: memref<f32>) {
  // expected-error @+1 {{a GPU's host cannot load}}
  %0 = memref.load %x[] : memref<f32>
  return
}

// -----

// CHECK-LABEL: @rows
// CHECK-COUNT-5: gpu.shuffle xor
// CHECK: blocks = 1, threads = 96
func.func @rows(%x: memref<3x100xf32>, %y: memref<3xf32>) {
  linalg.reduce {arith.addf} ins(%x : memref<3x100xf32>) outs(%y : memref<3xf32>) dimensions = [1]
  return
}
