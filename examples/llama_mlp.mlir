// The MLP of Llama 3 70B on 8 ranks, with sequence parallelism: 8192 tokens, hidden size 8192,
// inner size 28672. Shapes are per rank, and weights are laid out as PyTorch has them.
!shard = tensor<1024x8192xbf16>
!tokens = tensor<8192x8192xbf16>
!inner = tensor<8192x3584xbf16>
!up = tensor<3584x8192xbf16>
!down = tensor<8192x3584xbf16>
#id = affine_map<(m, n) -> (m, n)>

func.func @llama_mlp(%x: !shard, %gate_weight: !up, %up_weight: !up, %down_weight: !down) -> !shard {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3, 4, 5, 6, 7]] : !shard -> !tokens
  %gate = commfuse.gemm %all, %gate_weight transposed : (!tokens, !up) -> !inner
  %up = commfuse.gemm %all, %up_weight transposed : (!tokens, !up) -> !inner

  %one = arith.constant 1.0 : f32
  %empty = tensor.empty() : !inner
  %gated = linalg.generic {indexing_maps = [#id, #id, #id], iterator_types = ["parallel", "parallel"]}
      ins(%gate, %up : !inner, !inner) outs(%empty : !inner) {
  ^bb0(%g: bf16, %u: bf16, %unused: bf16):
    %wide = arith.extf %g : bf16 to f32
    %minus = arith.negf %wide : f32
    %exp = math.exp %minus : f32
    %sum = arith.addf %one, %exp : f32
    %silu = arith.divf %wide, %sum : f32
    %narrow = arith.truncf %silu : f32 to bf16
    %product = arith.mulf %narrow, %u : bf16
    linalg.yield %product : bf16
  } -> !inner

  %partial = commfuse.gemm %gated, %down_weight transposed : (!inner, !down) -> !tokens
  %y = commfuse.reduce_scatter sum %partial dim 0 over [[0, 1, 2, 3, 4, 5, 6, 7]] : !tokens -> !shard
  return %y : !shard
}
