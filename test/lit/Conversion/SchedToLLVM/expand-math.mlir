// RUN: commfuse-opt %s --commfuse-expand-math | FileCheck %s --implicit-check-not=math.exp

// CHECK: llvm.call_intrinsic "llvm.sqrt"
// CHECK: math.sin
func.func @f(%x: f32) -> f32 {
  %0 = math.exp %x : f32
  %1 = math.sqrt %0 : f32
  %2 = math.sin %1 : f32
  return %2 : f32
}
