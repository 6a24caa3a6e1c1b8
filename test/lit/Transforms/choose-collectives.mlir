// RUN: commfuse-opt %s --commfuse-choose-collectives --remarks-filter=commfuse 2>&1 | FileCheck %s
// RUN: commfuse-opt %s --commfuse-choose-collectives=all-reduce=one-shot --verify-diagnostics

func.func @f(%x: tensor<4xf32>) {
  // CHECK: all_reduce {{.*}}Choice=library
  // expected-error @+1 {{only the 'library' all-reduce algorithm is available}}
  %0 = commfuse.all_reduce sum %x over [[0, 1]] : tensor<4xf32>
  // CHECK: all_to_all {{.*}}Choice=unfused
  %1 = commfuse.all_to_all %x split 0 concat 0 over [[0, 1]] : tensor<4xf32> -> tensor<4xf32>
  return
}
