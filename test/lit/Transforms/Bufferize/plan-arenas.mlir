// RUN: commfuse-opt %s --commfuse-plan-arenas | FileCheck %s

// CHECK: memref.global constant @commfuse_constants : memref<2xi8> = dense<[7, 9]>
memref.global "private" constant @table : memref<2xi8> = dense<[7, 9]>

// The third buffer takes the place of the first.
// CHECK-LABEL: @chain(%arg0: memref<4xf32>, %arg1: memref<512xi8>, %arg2: memref<2xi8>)
// CHECK: memref.view %arg1[%c0]
// CHECK: memref.view %arg1[%c256]
// CHECK: memref.view %arg1[%c0_{{.*}}]
// CHECK: memref.view %arg2[%c0_{{.*}}]
func.func @chain(%x: memref<4xf32>) {
  %a = memref.alloc() : memref<4xf32>
  %b = memref.alloc() : memref<4xf32>
  %c = memref.alloc() : memref<4xf32>
  %t = memref.get_global @table : memref<2xi8>
  memref.copy %x, %a : memref<4xf32> to memref<4xf32>
  memref.copy %a, %b : memref<4xf32> to memref<4xf32>
  memref.copy %b, %c : memref<4xf32> to memref<4xf32>
  return
}

// A later trip reads %a again, so %b cannot take its place.
// CHECK-LABEL: @loop({{.*}} memref<512xi8>
func.func @loop(%x: memref<4xf32>, %n: index) {
  %a = memref.alloc() : memref<4xf32>
  scf.for %i = %n to %n step %n {
    memref.copy %a, %x : memref<4xf32> to memref<4xf32>
    %b = memref.alloc() : memref<4xf32>
    memref.copy %x, %b : memref<4xf32> to memref<4xf32>
  }
  return
}
