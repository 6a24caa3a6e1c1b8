// RUN: commfuse-opt %s --commfuse-optimize=gemm=generated --convert-commfuse-to-launches --commfuse-fuse-epilogues | FileCheck %s

// CHECK-LABEL: @equal_epilogues_are_kept_once
// CHECK-COUNT-2: commfuse.launch gemm {{.*}}resultType = f32, {{.*}}epilogue = "epilogue", storedType = bf16>
// CHECK-NOT: linalg.generic
func.func @equal_epilogues_are_kept_once(%x: tensor<8x8xbf16>) -> tensor<8x8xbf16> {
  %0 = commfuse.gemm %x, %x : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %1 = math.exp %0 : tensor<8x8xf32>
  %2 = arith.truncf %1 : tensor<8x8xf32> to tensor<8x8xbf16>
  %3 = commfuse.gemm %2, %x : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %4 = math.exp %3 : tensor<8x8xf32>
  %5 = arith.truncf %4 : tensor<8x8xf32> to tensor<8x8xbf16>
  return %5 : tensor<8x8xbf16>
}

// CHECK-LABEL: @f32_stays_exact
// CHECK: epilogue = "epilogue_0", storedType = f32
func.func @f32_stays_exact(%x: tensor<8x8xbf16>) -> tensor<8x8xf32> {
  %0 = commfuse.gemm %x, %x : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %1 = math.exp %0 : tensor<8x8xf32>
  return %1 : tensor<8x8xf32>
}

// CHECK-LABEL: @another_tensor_a_library_call_or_a_second_user
// CHECK-NOT: epilogue =
// CHECK: return
func.func @another_tensor_a_library_call_or_a_second_user(%x: tensor<8x8xf16>, %y: tensor<8x8xf16>) -> (tensor<8x8xf16>, tensor<8x8xf16>) {
  %0 = commfuse.gemm %x, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %1 = arith.mulf %0, %y : tensor<8x8xf16>
  %2 = commfuse.gemm %1, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %3 = math.sin %2 : tensor<8x8xf16>
  %4 = commfuse.gemm %3, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %5 = arith.negf %4 : tensor<8x8xf16>
  return %4, %5 : tensor<8x8xf16>, tensor<8x8xf16>
}

// CHECK: llvm.func internal @epilogue(%{{.*}}: f32) -> bf16
// CHECK: "llvm.nvvm.ex2.approx"
// CHECK: llvm.func internal @epilogue_0(%{{.*}}: f32) -> f32
// CHECK-NEXT: math.exp
