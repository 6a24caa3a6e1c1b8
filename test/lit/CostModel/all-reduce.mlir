// With a library that takes 50 us to launch, b bytes on 4 ranks take, in us:
//   push 11 + 12e-5 b, one-shot 14 + 6e-5 b, two-shot 20 + 3.2e-5 b,
//   library 66 + 1.875e-5 b, multimem 18 + 1.25e-5 b and 2e-6 b for each staging copy.
// RUN: sed 's/"collective_launch_us": 5/&0/' %S/Inputs/round.json > %t.json
// RUN: sed 's/"multicast": false/"multicast": true/' %t.json > %t.multicast.json
// DEFINE: %{choose} = commfuse-opt %s --commfuse-bound-sizes --commfuse-choose-collectives
// RUN: %{choose}=target=%t.json | FileCheck %s
// RUN: %{choose}='target=%t.json deterministic' | FileCheck %s --check-prefix=SAME-BITS
// RUN: %{choose}='target=%t.json all-reduce=one-shot' | FileCheck %s --check-prefix=FORCED
// RUN: %{choose}=target=%t.multicast.json --remarks-filter=commfuse 2>&1 | FileCheck %s --check-prefix=SWITCH
// RUN: %{choose}=target=host | FileCheck %s --check-prefix=HOST
// RUN: not %{choose}='target=%t.json all-reduce=multimem' 2>&1 | FileCheck %s --check-prefix=LACKS
// RUN: not %{choose}='target=%t.multicast.json all-reduce=multimem deterministic' 2>&1 | FileCheck %s --check-prefix=ORDER
// RUN: commfuse-plan --thresholds --target %t.json --ranks 4 | FileCheck %s --check-prefix=TABLE

// LACKS: error: the multimem all-reduce cannot be used: round has no NVSwitch multicast
// ORDER: error: the multimem all-reduce cannot be used: it does not sum in rank order

// The lines cross at 50000, 214285 and 3471698 bytes.
// TABLE: push up to 48 KiB
// TABLE-NEXT: one-shot up to 209 KiB
// TABLE-NEXT: two-shot up to 3.311 MiB
// TABLE-NEXT: library above
// TABLE: 1 MiB two-shot 76.9 64 - - 53.6 64 85.7 20

// CHECK: using <push up_to 49000, one_shot up_to 214000, two_shot up_to 3471000, library> :
// SAME-BITS: using <push up_to 49000, one_shot up_to 214000, two_shot> required
// FORCED: using <push up_to 49000, one_shot> required
// HOST: using <library> :
!rows = tensor<?x250xf32>
func.func @varying(%x: !rows {commfuse.max_size = 10000}) -> !rows {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : !rows
  return %y : !rows
}

!four_mb = tensor<1000000xf32>
// SWITCH: Function=staged {{.*}}Choice=multimem, {{.*}}multimem=84.000
func.func @staged(%x: !four_mb) -> !four_mb {
  %y = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : !four_mb
  return %y : !four_mb
}

// SWITCH: Function=between_temporaries {{.*}}multimem=68.000
func.func @between_temporaries(%x: !four_mb) -> !four_mb {
  %a = arith.negf %x : !four_mb
  %b = commfuse.all_reduce sum %a over [[0, 1, 2, 3]] : !four_mb
  %y = arith.negf %b : !four_mb
  return %y : !four_mb
}

// At 2 MB two-shot takes 84 us and 64 of the 100 multiprocessors, and the library 103.5 us and
// 20. Beside a long GEMM they cost 53.8 and 20.7 us. The GEMM can hide only one of the two.
// CHECK-LABEL: @beside_a_gemm
// CHECK: using <library>
// CHECK: using <two_shot>
!two_mb = tensor<500000xf32>
!square = tensor<2560x2560xbf16>
func.func @beside_a_gemm(%x: !two_mb, %w: !square) -> (!two_mb, !square) {
  %a = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] : !two_mb
  %p = commfuse.gemm %w, %w : (!square, !square) -> !square
  %b = commfuse.all_reduce sum %a over [[0, 1, 2, 3]] : !two_mb
  return %b, %p : !two_mb, !square
}

// CHECK-LABEL: @written
// CHECK: using <two_shot> :
// CHECK: using <push> :
func.func @written(%x: tensor<4xf32>) {
  %kept = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] using <two_shot> : tensor<4xf32>
  %lacking = commfuse.all_reduce sum %x over [[0, 1, 2, 3]] using <multimem> : tensor<4xf32>
  return
}
