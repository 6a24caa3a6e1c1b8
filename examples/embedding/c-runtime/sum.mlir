func.func @sum(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = commfuse.all_reduce sum %x over [[0, 1]] : tensor<4xf32>
  return %y : tensor<4xf32>
}
