// RUN: commfuse-opt %s | commfuse-opt | FileCheck %s
// RUN: commfuse-opt %s --mlir-print-op-generic | commfuse-opt | FileCheck %s
// RUN: commfuse-opt %s --emit-bytecode | commfuse-opt | FileCheck %s

// CHECK-LABEL: @collectives
func.func @collectives(%x: tensor<4x8xf32>) {
  // CHECK: commfuse.rank
  %rank = commfuse.rank
  // CHECK: all_gather %arg0 dim 1 over {{\[}}[0, 2], [3, 1]] : tensor<4x8xf32> -> tensor<4x16xf32>
  %0 = commfuse.all_gather %x dim 1 over [[0, 2], [3, 1]] : tensor<4x8xf32> -> tensor<4x16xf32>
  // CHECK: reduce_scatter avg %arg0 dim 0 over {{\[}}[0, 1, 2, 3]] : tensor<4x8xf32> -> tensor<1x8xf32>
  %1 = commfuse.reduce_scatter avg %x dim 0 over [[0, 1, 2, 3]] : tensor<4x8xf32> -> tensor<1x8xf32>
  // CHECK: all_reduce max %arg0 over {{\[}}[0], [1], [2], [3]] : tensor<4x8xf32>
  %2 = commfuse.all_reduce max %x over [[0], [1], [2], [3]] : tensor<4x8xf32>
  // CHECK: all_to_all %arg0 split 1 concat 0 over {{\[}}[0, 1], [2, 3]] : tensor<4x8xf32> -> tensor<8x4xf32>
  %3 = commfuse.all_to_all %x split 1 concat 0 over [[0, 1], [2, 3]] : tensor<4x8xf32> -> tensor<8x4xf32>
  return
}

// CHECK-LABEL: @gemms
func.func @gemms(%x: tensor<4x8xf16>, %u: tensor<8x2xf16>, %v: tensor<6x8xf16>, %b: tensor<6xf32>) {
  // CHECK: gemm %arg0, %arg2 transposed bias %arg3 tile <m = 64, n = 128, k = 32, stages = 3, warpsM = 2, warpsN = 2> :
  %0 = commfuse.gemm %x, %v transposed bias %b tile <m = 64, n = 128, k = 32, stages = 3, warpsM = 2, warpsN = 2>
      : (tensor<4x8xf16>, tensor<6x8xf16>, tensor<6xf32>) -> tensor<4x6xf32>
  // CHECK: %{{.*}}:3 = commfuse.all_gather_gemm %arg0 [%arg1, %arg2 transposed bias %arg3] over {{\[}}[0, 1], [2, 3]] :
  %1:3 = commfuse.all_gather_gemm %x [%u, %v transposed bias %b] over [[0, 1], [2, 3]]
      : (tensor<4x8xf16>, tensor<8x2xf16>, tensor<6x8xf16>, tensor<6xf32>)
      -> (tensor<8x2xf16>, tensor<8x6xf32>, tensor<8x8xf16>)
  // CHECK: gemm_reduce_scatter min %arg0, %arg1 over {{\[}}[0, 1], [2, 3]] : {{.*}} -> tensor<2x2xf16>
  %2 = commfuse.gemm_reduce_scatter min %x, %u over [[0, 1], [2, 3]]
      : (tensor<4x8xf16>, tensor<8x2xf16>) -> tensor<2x2xf16>
  return
}

// CHECK-LABEL: @whole_tensors
func.func @whole_tensors(%x: tensor<8xf32>) {
  // CHECK: commfuse.collective_permute %arg0 from [-1, 0] over {{\[}}[0, 1]] peer : tensor<8xf32>
  %0 = commfuse.collective_permute %x from [-1, 0] over [[0, 1]] peer : tensor<8xf32>
  // CHECK: commfuse.broadcast %arg0 root 1 over {{\[}}[0, 1]] : tensor<8xf32>
  %1 = commfuse.broadcast %x root 1 over [[0, 1]] : tensor<8xf32>
  return
}
