// RUN: commfuse-opt %s --commfuse-rewrite-all-reduces --remarks-filter=commfuse 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=WHY < %t

// CHECK-LABEL: @sum
// CHECK-NEXT: %[[SUM:.*]] = linalg.add ins(%arg0, %arg1
// CHECK-NEXT: %[[ALL:.*]] = commfuse.all_reduce sum %[[SUM]]
// CHECK-NEXT: return %[[ALL]]
// WHY: all_reduce_rewrite {{.*}}Choice=sum
func.func @sum(%a: tensor<4xi32>, %b: tensor<4xi32>) -> tensor<4xi32> {
  %0 = commfuse.all_reduce sum %a over [[0, 1]] : tensor<4xi32>
  %1 = commfuse.all_reduce sum %b over [[0, 1]] : tensor<4xi32>
  %2 = linalg.add ins(%0, %1 : tensor<4xi32>, tensor<4xi32>) outs(%a : tensor<4xi32>) -> tensor<4xi32>
  return %2 : tensor<4xi32>
}

// The third needs the first, and the fourth has another type.
// CHECK-LABEL: @joined
// CHECK-NEXT: %[[BOTH:.*]]:2 = commfuse.all_reduce_many sum %arg0, %arg1
// CHECK-NEXT: commfuse.all_reduce sum %[[BOTH]]#0
// CHECK-NEXT: commfuse.all_reduce sum %arg2
// WHY: all_reduce_rewrite {{.*}}Choice=joined
func.func @joined(%a: tensor<4xf32>, %b: tensor<9xf32>, %c: tensor<4xf16>) {
  %0 = commfuse.all_reduce sum %a over [[0, 1]] : tensor<4xf32>
  %1 = commfuse.all_reduce sum %b over [[0, 1]] : tensor<9xf32>
  %2 = commfuse.all_reduce sum %0 over [[0, 1]] : tensor<4xf32>
  %3 = commfuse.all_reduce sum %c over [[0, 1]] : tensor<4xf16>
  return
}
