// RUN: commfuse-opt %s --commfuse-choose-gemm-kernels | FileCheck %s --check-prefixes=CHECK,AUTO
// RUN: commfuse-opt %s --commfuse-choose-gemm-kernels=gemm=generated | FileCheck %s --check-prefixes=CHECK,GENERATED
// RUN: commfuse-opt %s --commfuse-choose-gemm-kernels=gemm=library | FileCheck %s --implicit-check-not=tile
// RUN: commfuse-opt %s --commfuse-choose-gemm-kernels='target=host gemm=generated' | FileCheck %s --implicit-check-not=tile

func.func @f(%x: tensor<8x8xf16>, %y: tensor<8x8xf32>) {
  // AUTO: gemm %arg0, %arg0 :
  // GENERATED: gemm %arg0, %arg0 tile
  %0 = commfuse.gemm %x, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // AUTO: stages = 7
  // GENERATED: stages = 7
  %1 = commfuse.gemm %x, %x tile <m = 64, n = 64, k = 32, stages = 7, warpsM = 2, warpsN = 2>
      : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  // CHECK: gemm %arg1, %arg1 :
  %2 = commfuse.gemm %y, %y : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf32>
  return
}
