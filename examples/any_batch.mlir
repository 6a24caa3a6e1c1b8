// One compiled program for 1 to 256 rows a rank, on 2 ranks.
func.func @any_batch(%x: tensor<?x64xbf16> {commfuse.max_size = 256}, %up: tensor<64x96xbf16>,
                     %down: tensor<96x64xbf16>) -> tensor<?x64xbf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1]] : tensor<?x64xbf16> -> tensor<?x64xbf16>
  %h = commfuse.gemm %all, %up : (tensor<?x64xbf16>, tensor<64x96xbf16>) -> tensor<?x96xbf16>
  %a = math.tanh %h : tensor<?x96xbf16>
  %p = commfuse.gemm %a, %down : (tensor<?x96xbf16>, tensor<96x64xbf16>) -> tensor<?x64xbf16>
  %y = commfuse.reduce_scatter sum %p dim 0 over [[0, 1]] : tensor<?x64xbf16> -> tensor<?x64xbf16>
  return %y : tensor<?x64xbf16>
}
