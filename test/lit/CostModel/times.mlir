// On Inputs/round.json a launch takes 10 us, and a MB takes 1 us in memory, 10 us on a link and
// 100 us on a network card. Each of 100 multiprocessors does a 128x128 tile in k / 64 us.
// RUN: commfuse-plan %s --target %S/Inputs/round.json | FileCheck %s
// RUN: sed 's/"host_call_us": 0/"host_call_us": 50/' %S/Inputs/round.json > %t.json
// RUN: commfuse-plan %s --target %t.json | FileCheck %s --check-prefix=SLOW-HOST

!lhs = tensor<1280x6400xbf16>
!weight = tensor<6400x1280xbf16>
!product = tensor<1280x1280xbf16>
!part = tensor<250000xf32>
!whole = tensor<1000000xf32>

// CHECK: @one_wave: 110.0 us
func.func @one_wave(%x: !lhs, %w: !weight) -> !product {
  %y = commfuse.gemm %x, %w : (!lhs, !weight) -> !product
  return %y : !product
}

// A tenth more rows would need a second wave, so the library takes tiles of 128x192.
// CHECK: @just_over_a_wave: 160.0 us
func.func @just_over_a_wave(%x: tensor<1408x6400xbf16>, %w: !weight) -> tensor<1408x1280xbf16> {
  %y = commfuse.gemm %x, %w : (tensor<1408x6400xbf16>, !weight) -> tensor<1408x1280xbf16>
  return %y : tensor<1408x1280xbf16>
}

// The weight is 100 MB.
// CHECK: @memory_bound: 110.2 us
func.func @memory_bound(%x: tensor<8x10000xbf16>, %w: tensor<10000x5000xbf16>) -> tensor<8x5000xbf16> {
  %y = commfuse.gemm %x, %w : (tensor<8x10000xbf16>, tensor<10000x5000xbf16>) -> tensor<8x5000xbf16>
  return %y : tensor<8x5000xbf16>
}

// Three steps: 5 + 3 + 0.003 * 10 / 0.5.
// CHECK: @ll: 8.1 us
func.func @ll(%x: tensor<250xf32>) -> tensor<1000xf32> {
  %y = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3], [4, 5, 6, 7]] : tensor<250xf32> -> tensor<1000xf32>
  return %y : tensor<1000xf32>
}

// Six steps: 5 + 10 + 6 + 6 * 10 / 0.8.
// CHECK: @ll128: 96.0 us
func.func @ll128(%x: !whole) -> !whole {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3], [4, 5, 6, 7]] : !whole
  return %y : !whole
}

// 5 + 40 + 3 + 300 * 10.
// CHECK: @simple: 3048.0 us
func.func @simple(%x: tensor<100000000xf32>) -> tensor<25000000xf32> {
  %y = commfuse.reduce_scatter sum %x dim 0 over [[0, 1, 2, 3], [4, 5, 6, 7]] : tensor<100000000xf32> -> tensor<25000000xf32>
  return %y : tensor<25000000xf32>
}

// Seven steps, one hop and four cards: 5 + 40 + 7 * 2 + 20 + 70 * 100 / 4.
// CHECK: @two_nodes: 1829.0 us
func.func @two_nodes(%x: tensor<2500000xf32>) -> tensor<20000000xf32> {
  %y = commfuse.all_gather %x dim 0 over [[0, 1, 2, 3, 4, 5, 6, 7]] : tensor<2500000xf32> -> tensor<20000000xf32>
  return %y : tensor<20000000xf32>
}

// The gather's 55.5 us take a fifth of the chip from the GEMM. A slow host begins the GEMM at 50.
// CHECK: @overlapped: 121.1 us, against 165.5 us
// SLOW-HOST: @overlapped: 161.1 us
func.func @overlapped(%p: !part, %x: !lhs, %w: !weight) -> (!whole, !product) {
  %token = commfuse.start {
    %all = commfuse.all_gather %p dim 0 over [[0, 1, 2, 3], [4, 5, 6, 7]] : !part -> !whole
    commfuse.yield %all : !whole
  }
  %y = commfuse.gemm %x, %w : (!lhs, !weight) -> !product
  %all = commfuse.wait %token : !whole
  return %all, %y : !whole, !product
}

// Each trip reads and writes 4 MB.
// CHECK: @loop: 180.0 us
// SLOW-HOST: @loop: 500.0 us
func.func @loop(%x: !whole) -> !whole {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %ten = arith.constant 10 : index
  %y = scf.for %i = %zero to %ten step %one iter_args(%v = %x) -> !whole {
    %next = arith.mulf %v, %v : !whole
    scf.yield %next : !whole
  }
  return %y : !whole
}

// The rewrite leaves one all-reduce, but the baseline keeps both. The sum takes 10 + 12 us.
// CHECK: @rewritten: 118.0 us, against 214.0 us
func.func @rewritten(%a: !whole, %b: !whole) -> !whole {
  %c = commfuse.all_reduce sum %a over [[0, 1, 2, 3], [4, 5, 6, 7]] : !whole
  %d = commfuse.all_reduce sum %b over [[0, 1, 2, 3], [4, 5, 6, 7]] : !whole
  %y = arith.addf %c, %d : !whole
  return %y : !whole
}
