// RUN: commfuse-opt %s --split-input-file --verify-diagnostics --commfuse-outline-kernels | FileCheck %s

// CHECK-LABEL: @f
// CHECK: commfuse.launch kernel ins(%arg0 {{.*}}symbol = "map_1", blocks = 1, threads = 75
// CHECK: commfuse.launch kernel ins(%arg1 {{.*}}symbol = "map_1"
// CHECK: commfuse.launch copy ins(%arg0
// CHECK: gpu.func @map_1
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
// CHECK: blocks = 1, threads = 96
// CHECK-COUNT-5: gpu.shuffle xor
func.func @rows(%x: memref<3x100xf32>, %y: memref<3xf32>) {
  linalg.reduce {arith.addf} ins(%x : memref<3x100xf32>) outs(%y : memref<3xf32>) dimensions = [1]
  return
}
