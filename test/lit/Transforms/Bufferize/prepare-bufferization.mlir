// RUN: commfuse-opt %s --commfuse-prepare-bufferization | FileCheck %s

// CHECK-LABEL: @f(%arg0: memref<4xf32>, %arg1: memref<4xf32> {bufferize.result}, %arg2: memref<4xf32> {bufferize.result}) {
// CHECK: %[[X:.*]] = bufferization.to_tensor %arg0 restrict :
// CHECK: %[[FIRST:.*]] = bufferization.to_tensor %arg1 restrict writable
// CHECK: %[[SECOND:.*]] = bufferization.to_tensor %arg2 restrict writable
// CHECK: %[[ONES:.*]] = linalg.fill
// CHECK: materialize_in_destination %[[X]] in %[[FIRST]]
// CHECK: materialize_in_destination %[[ONES]] in %[[SECOND]]
func.func @f(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
  %ones = arith.constant dense<1.0> : tensor<4xf32>
  return %x, %ones : tensor<4xf32>, tensor<4xf32>
}
