// RUN: commfuse-opt %s --commfuse-widen-sums | FileCheck %s

// CHECK-LABEL: @narrow
// CHECK: arith.addf {{.*}} : f32
// CHECK: linalg.copy {{.*}}f32>) outs({{.*}}bf16>)
func.func @narrow(%x: tensor<4096xbf16>, %init: tensor<bf16>) -> tensor<bf16> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4096xbf16>) outs(%init : tensor<bf16>) dimensions = [0]
  return %y : tensor<bf16>
}

// CHECK-LABEL: @narrow_and_long
// CHECK: arith.addf {{.*}} : f64
func.func @narrow_and_long(%x: tensor<4097xf16>, %init: tensor<f16>) -> tensor<f16> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4097xf16>) outs(%init : tensor<f16>) dimensions = [0]
  return %y : tensor<f16>
}

// CHECK-LABEL: @long
// CHECK: arith.addf {{.*}} : f64
// CHECK: linalg.copy {{.*}}f64>) outs({{.*}}f32>)
func.func @long(%x: tensor<257xf32>, %init: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<257xf32>) outs(%init : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// CHECK-LABEL: @short
// CHECK-NEXT: linalg.reduce
// CHECK-NEXT: return
func.func @short(%x: tensor<256xf32>, %init: tensor<f32>) -> tensor<f32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<256xf32>) outs(%init : tensor<f32>) dimensions = [0]
  return %y : tensor<f32>
}

// A maximum does not round.
// CHECK-LABEL: @maximum
// CHECK-NEXT: linalg.reduce
// CHECK-NEXT: return
func.func @maximum(%x: tensor<9000xbf16>, %init: tensor<bf16>) -> tensor<bf16> {
  %y = linalg.reduce { arith.maximumf } ins(%x : tensor<9000xbf16>) outs(%init : tensor<bf16>) dimensions = [0]
  return %y : tensor<bf16>
}

// CHECK-LABEL: @softmax
// CHECK: math.exp {{.*}} : f32
// CHECK: arith.addf {{.*}} : f32
// CHECK: linalg.copy {{.*}}f32>) outs({{.*}}bf16>)
func.func @softmax(%x: tensor<2x64xbf16>) -> tensor<2x64xbf16> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<2x64xbf16>) outs(%x : tensor<2x64xbf16>) -> tensor<2x64xbf16>
  return %y : tensor<2x64xbf16>
}
