// RUN: commfuse-opt %s --commfuse-bound-sizes --commfuse-lower | FileCheck %s

// No batch reaches the library.
// CHECK-LABEL: @dynamic
// CHECK: %[[BYTES:.*]] = commfuse.extent 400
// CHECK: %[[FITS:.*]] = arith.cmpi ule, %[[BYTES]], %c64
// CHECK: scf.if %[[FITS]] {
// CHECK-NEXT: algorithms<push up_to 64>
// CHECK-NEXT: } else {
// CHECK-NEXT: algorithms<two_shot>
// CHECK-NOT: commfuse.launch
func.func @dynamic(%x: tensor<?xf32> {commfuse.max_size = 100}) -> tensor<?xf32> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 64, two_shot up_to 400, library> : tensor<?xf32>
  return %0 : tensor<?xf32>
}

// CHECK-LABEL: @static
// CHECK-NEXT: algorithms<push>
func.func @static(%x: tensor<16xf32>) -> tensor<16xf32> {
  %0 = commfuse.all_reduce sum %x over [[0, 1]] using <push up_to 64, library> : tensor<16xf32>
  return %0 : tensor<16xf32>
}
