// RUN: commfuse-opt %s --commfuse-optimize='target=h100-sxm tune=on' | FileCheck %s
// RUN: commfuse-opt %s --commfuse-optimize='target=h100-sxm tune=off' | FileCheck %s --check-prefix=OFF
// RUN: commfuse-opt %s --commfuse-optimize='target=h100-sxm tune=on deterministic' | FileCheck %s --check-prefix=SAME-BITS

// OFF-NOT: rivals

// CHECK-LABEL: @gather
// CHECK: commfuse.all_gather_gemm {{.*}}commfuse.rivals = [{{.*}}sequence
func.func @gather(%x: tensor<1024x8192xbf16>, %w: tensor<8192x8192xbf16>) -> tensor<4096x8192xbf16> {
  %all = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3]] : tensor<1024x8192xbf16> -> tensor<4096x8192xbf16>
  %y = commfuse.gemm %all, %w : (tensor<4096x8192xbf16>, tensor<8192x8192xbf16>) -> tensor<4096x8192xbf16>
  return %y : tensor<4096x8192xbf16>
}

// CHECK-LABEL: @reduce
// CHECK: commfuse.rivals = [{{.*}}library
// SAME-BITS-LABEL: @reduce
// SAME-BITS-NOT: {{library|multimem}}
func.func @reduce(%x: tensor<4096xbf16>) -> tensor<4096xbf16> {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : tensor<4096xbf16>
  return %y : tensor<4096xbf16>
}
