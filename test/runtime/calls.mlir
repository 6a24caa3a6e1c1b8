func.func @mlp(%x: tensor<8x16xf16>, %up: tensor<16x24xf16>, %down: tensor<24x16xf16>)
    -> tensor<8x16xf16> {
  %h = commfuse.all_gather_gemm %x [%up] over [[0, 1]]
      tile <m = 128, n = 128, k = 64, stages = 3, warpsM = 8, warpsN = 1, wgmma = true, cluster = 2>
      : (tensor<8x16xf16>, tensor<16x24xf16>) -> tensor<16x24xf16>
  %y = commfuse.gemm_reduce_scatter sum %h, %down over [[0, 1]]
      : (tensor<16x24xf16>, tensor<24x16xf16>) -> tensor<8x16xf16>
  return %y : tensor<8x16xf16>
}
func.func @sum(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = commfuse.all_reduce sum %x over [[0, 1]] using <one_shot> : tensor<4xf32>
  return %y : tensor<4xf32>
}
func.func @exchange(%rows: tensor<4x2xf32>, %counts: tensor<2xi64>)
    -> (tensor<4x2xf32>, tensor<2xi64>) {
  %r:2 = commfuse.all_to_all_v [(%rows, %counts) <padded>] over [[0, 1]]
      : (tensor<4x2xf32>, tensor<2xi64>) -> (tensor<4x2xf32>, tensor<2xi64>)
  return %r#0, %r#1 : tensor<4x2xf32>, tensor<2xi64>
}
func.func @largest(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = commfuse.all_reduce max %x over [[0, 1]] using <one_shot> : tensor<4xf32>
  return %y : tensor<4xf32>
}
