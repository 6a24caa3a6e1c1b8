// The gradient of a layer's weight, from one rank's part of the batch.
func.func @gradient(%x: tensor<8x32xf32>, %dy: tensor<32x16xf32>) -> tensor<8x16xf32> {
  %zero = arith.constant dense<0.0> : tensor<8x16xf32>
  %dw = linalg.matmul ins(%x, %dy : tensor<8x32xf32>, tensor<32x16xf32>)
      outs(%zero : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %dw : tensor<8x16xf32>
}
