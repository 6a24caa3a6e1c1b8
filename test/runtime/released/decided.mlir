module attributes {commfuse.ranks = 2 : i64, commfuse.version = 1 : i64} {
  func.func @mlp(%arg0: tensor<8x16xf16>, %arg1: tensor<16x24xf16>, %arg2: tensor<24x16xf16>) -> tensor<8x16xf16> {
    %0 = commfuse.all_gather_gemm %arg0  [%arg1] over [[0, 1]] tile <m = 128, n = 128, k = 64, stages = 3, warpsM = 8, warpsN = 1, wgmma = true, cluster = 2> : (tensor<8x16xf16>, tensor<16x24xf16>) -> tensor<16x24xf16>
    %1 = commfuse.gemm_reduce_scatter sum %0, %arg2 over [[0, 1]] tile <m = 64, n = 64, k = 32, stages = 4, warpsM = 2, warpsN = 2> : (tensor<16x24xf16>, tensor<24x16xf16>) -> tensor<8x16xf16>
    return %1 : tensor<8x16xf16>
  }
  func.func @sum(%arg0: tensor<4xf32>) -> tensor<4xf32> {
    %0 = commfuse.all_reduce sum %arg0 over [[0, 1]] using <one_shot> : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
  func.func @exchange(%arg0: tensor<4x2xf32>, %arg1: tensor<2xi64>) -> (tensor<4x2xf32>, tensor<2xi64>) {
    %0:2 = commfuse.all_to_all_v [(%arg0, %arg1) <padded>] over [[0, 1]] peer : (tensor<4x2xf32>, tensor<2xi64>) -> (tensor<4x2xf32>, tensor<2xi64>)
    return %0#0, %0#1 : tensor<4x2xf32>, tensor<2xi64>
  }
}

