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

// -----

// One row cannot fill a GPU, so a first kernel sums its parts.
// CHECK-LABEL: @one_long_row
// CHECK-COUNT-2: sched.execute
// CHECK-NOT: sched.execute
// CHECK: return
func.func @one_long_row(%x: memref<1x1048576xf32>, %y: memref<1xf32>) {
  linalg.reduce {arith.addf} ins(%x : memref<1x1048576xf32>) outs(%y : memref<1xf32>) dimensions = [1]
  return
}

// -----

// Four threads share the rows of each column.
// CHECK-LABEL: @scatter
// CHECK: sched.execute
// CHECK-NEXT: return
// CHECK: arith.remui
// CHECK: blocks = 1, threads = 32
func.func @scatter(%u: memref<5x8xf32>, %x: memref<100x8xf32>, %i: memref<5xi64>) {
  commfuse.index_update sum %u into %x at %i dim 0 : memref<5x8xf32>, memref<100x8xf32>, memref<5xi64>
  return
}
