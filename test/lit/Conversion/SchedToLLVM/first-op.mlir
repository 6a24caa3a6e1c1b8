// RUN: commfuse-opt %s --convert-sched-to-llvm | FileCheck %s

// The op that the function starts with is replaced.
// CHECK: llvm.alloca
// CHECK: arith.index_cast
func.func @f() {
  %rank = commfuse.rank
  return
}
