// Both fused ops on four ranks, each of which multiplies 256x256 by 256x256.

func.func @all_gather_gemm(%x: tensor<64x256xbf16>, %w: tensor<256x256xbf16>)
    -> tensor<256x256xbf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]]
      : tensor<64x256xbf16> -> tensor<256x256xbf16>
  %y = commfuse.gemm %all, %w
      : (tensor<256x256xbf16>, tensor<256x256xbf16>) -> tensor<256x256xbf16>
  return %y : tensor<256x256xbf16>
}

func.func @gemm_reduce_scatter(%x: tensor<256x256xbf16>, %w: tensor<256x256xbf16>)
    -> tensor<64x256xbf16> {
  %part = commfuse.gemm %x, %w
      : (tensor<256x256xbf16>, tensor<256x256xbf16>) -> tensor<256x256xbf16>
  %y = commfuse.reduce_scatter sum %part dim 0 over [[0, 1, 2, 3]]
      : tensor<256x256xbf16> -> tensor<64x256xbf16>
  return %y : tensor<64x256xbf16>
}
