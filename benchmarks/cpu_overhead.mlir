// Each GEMM with its collective on two ranks, for commfuse-bench-cpu.

func.func @all_gather_gemm_512(%x: tensor<256x1024xf32>, %w: tensor<1024x2048xf32>)
    -> tensor<512x2048xf32> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]]
      : tensor<256x1024xf32> -> tensor<512x1024xf32>
  %y = commfuse.gemm %all, %w
      : (tensor<512x1024xf32>, tensor<1024x2048xf32>) -> tensor<512x2048xf32>
  return %y : tensor<512x2048xf32>
}

func.func @gemm_reduce_scatter_512(%x: tensor<512x1024xf32>, %w: tensor<1024x2048xf32>)
    -> tensor<256x2048xf32> {
  %part = commfuse.gemm %x, %w
      : (tensor<512x1024xf32>, tensor<1024x2048xf32>) -> tensor<512x2048xf32>
  %y = commfuse.reduce_scatter sum %part dim 0 over [[0, 1]]
      : tensor<512x2048xf32> -> tensor<256x2048xf32>
  return %y : tensor<256x2048xf32>
}

func.func @all_gather_gemm_32(%x: tensor<16x4096xf32>, %w: tensor<4096x4096xf32>)
    -> tensor<32x4096xf32> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]]
      : tensor<16x4096xf32> -> tensor<32x4096xf32>
  %y = commfuse.gemm %all, %w
      : (tensor<32x4096xf32>, tensor<4096x4096xf32>) -> tensor<32x4096xf32>
  return %y : tensor<32x4096xf32>
}

func.func @gemm_reduce_scatter_32(%x: tensor<32x4096xf32>, %w: tensor<4096x4096xf32>)
    -> tensor<16x4096xf32> {
  %part = commfuse.gemm %x, %w
      : (tensor<32x4096xf32>, tensor<4096x4096xf32>) -> tensor<32x4096xf32>
  %y = commfuse.reduce_scatter sum %part dim 0 over [[0, 1]]
      : tensor<32x4096xf32> -> tensor<16x4096xf32>
  return %y : tensor<16x4096xf32>
}
