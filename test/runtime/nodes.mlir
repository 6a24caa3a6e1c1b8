// Two fused ops span two nodes of two GPUs, and so fall back to four chunks over NCCL.
// Then a gather stays within the nodes.
func.func @layer(%x: tensor<1024x2xf32>, %w: tensor<2x2xf32>) -> (tensor<4096x2xf32>, tensor<2048x2xf32>) {
  %h = commfuse.all_gather_gemm %x [%w] over [[0, 1, 2, 3]]
      using [<pipeline, chunks = 2>, <pipeline, chunks = 4, library = true>]
      : (tensor<1024x2xf32>, tensor<2x2xf32>) -> tensor<4096x2xf32>
  %y = commfuse.gemm_reduce_scatter sum %h, %w over [[0, 1, 2, 3]]
      using [<pipeline, chunks = 2>, <pipeline, chunks = 4, library = true>]
      : (tensor<4096x2xf32>, tensor<2x2xf32>) -> tensor<1024x2xf32>
  %z = commfuse.all_gather %y dim 0 over [[0, 1], [2, 3]] peer : tensor<1024x2xf32> -> tensor<2048x2xf32>
  return %h, %z : tensor<4096x2xf32>, tensor<2048x2xf32>
}
