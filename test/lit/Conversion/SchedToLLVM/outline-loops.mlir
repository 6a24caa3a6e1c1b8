// RUN: commfuse-opt %s --commfuse-outline-loops | FileCheck %s

// CHECK-LABEL: @buffers
// CHECK-NEXT: call @[[LOOPS:.*]](%arg0)
// CHECK-NEXT: call @[[LOOPS]](%arg1)
func.func @buffers(%x: memref<4xf32>, %y: memref<4xf32>) {
  linalg.exp ins(%x : memref<4xf32>) outs(%x : memref<4xf32>)
  linalg.exp ins(%y : memref<4xf32>) outs(%y : memref<4xf32>)
  return
}

// CHECK-LABEL: @tensors
// CHECK-NEXT: linalg.exp
func.func @tensors(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = linalg.exp ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
