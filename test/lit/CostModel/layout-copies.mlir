// Each tensor is 1 MB. On Inputs/round.json the library's all-to-all takes 5 + 1 + 10 us, the
// kernel over peer memory 10 + 4 + 10 + 2, and each copy 10 + 2.
// DEFINE: %{choose} = commfuse-opt %s --remarks-filter=commfuse --commfuse-choose-collectives
// RUN: %{choose}=target=%S/Inputs/round.json 2>&1 | FileCheck %s
// RUN: %{choose}='target=%S/Inputs/round.json fuse=never' 2> /dev/null | FileCheck %s --check-prefix=NEVER --implicit-check-not=peer
// RUN: %{choose}=target=host 2>&1 | FileCheck %s --check-prefix=HOST --implicit-check-not='(split' --implicit-check-not='concat)'

// NEVER: @dimensions
// HOST: the library pays no copy; CPUs read and write interleaved parts in place
!x = tensor<10x250x100xf32>
func.func @dimensions(%x: !x) {
  // CHECK: [[@LINE+1]]:{{.*}}Choice=unfused, {{.*}}fused=26.000, {{.*}}unfused=16.000, {{.*}}pays no copy
  %0 = commfuse.all_to_all %x split 0 concat 0 over [[0, 1]] : !x -> !x
  // CHECK: [[@LINE+1]]:{{.*}}Choice=fused, {{.*}}unfused=28.000, {{.*}}pays 1 copy (split)
  %1 = commfuse.all_to_all %x split 1 concat 0 over [[0, 1]] : !x -> tensor<20x125x100xf32>
  // CHECK: [[@LINE+1]]:{{.*}}unfused=28.000, {{.*}}pays 1 copy (concat)
  %2 = commfuse.all_to_all %x split 0 concat 2 over [[0, 1]] : !x -> tensor<5x250x200xf32>
  // CHECK: [[@LINE+1]]:{{.*}}fused=26.000, {{.*}}unfused=40.000, {{.*}}pays 2 copies (split, concat)
  %3 = commfuse.all_to_all %x split 1 concat 1 over [[0, 1]] : !x -> !x
  return
}

func.func @strided(%wide: tensor<10x250x200xf32>) {
  %x = tensor.extract_slice %wide[0, 0, 0] [10, 250, 100] [1, 1, 1] : tensor<10x250x200xf32> to !x
  // CHECK: [[@LINE+1]]:{{.*}}unfused=28.000, {{.*}}pays 1 copy (strided input)
  %0 = commfuse.all_to_all %x split 0 concat 0 over [[0, 1]] : !x -> !x
  // CHECK: [[@LINE+1]]:{{.*}}unfused=40.000, {{.*}}pays 2 copies (strided input, split)
  %1 = commfuse.all_to_all %x split 1 concat 0 over [[0, 1]] : !x -> tensor<20x125x100xf32>
  // CHECK: [[@LINE+1]]:{{.*}}unfused=40.000, {{.*}}pays 2 copies (strided input, concat)
  %2 = commfuse.all_to_all %x split 0 concat 2 over [[0, 1]] : !x -> tensor<5x250x200xf32>
  // CHECK: [[@LINE+1]]:{{.*}}fused=38.000, {{.*}}unfused=52.000, {{.*}}pays 3 copies (strided input, split, concat)
  %3 = commfuse.all_to_all %x split 1 concat 1 over [[0, 1]] : !x -> !x
  %view = tensor.collapse_shape %x [[0, 1], [2]] : !x into tensor<2500x100xf32>
  // CHECK: [[@LINE+1]]:{{.*}}pays 1 copy (strided input)
  %4 = commfuse.all_to_all %view split 0 concat 0 over [[0, 1]] : tensor<2500x100xf32> -> tensor<2500x100xf32>
  return
}

!long = tensor<20x250x100xf32>
func.func @slices(%long: !long) {
  %rows = tensor.extract_slice %long[4, 0, 0] [10, 250, 100] [1, 1, 1] : !long to !x
  // CHECK: [[@LINE+1]]:{{.*}}pays no copy
  %0 = commfuse.all_to_all %rows split 0 concat 0 over [[0, 1]] : !x -> !x
  %alternate = tensor.extract_slice %long[0, 0, 0] [10, 250, 100] [2, 1, 1] : !long to !x
  // CHECK: [[@LINE+1]]:{{.*}}pays 1 copy (strided input)
  %1 = commfuse.all_to_all %alternate split 0 concat 0 over [[0, 1]] : !x -> !x
  %run = tensor.extract_slice %long[3, 50, 0] [1, 100, 100] [1, 1, 1] : !long to tensor<100x100xf32>
  // CHECK: [[@LINE+1]]:{{.*}}pays no copy
  %2 = commfuse.all_to_all %run split 0 concat 0 over [[0, 1]] : tensor<100x100xf32> -> tensor<100x100xf32>
  %fresh = arith.negf %alternate : !x
  // CHECK: [[@LINE+1]]:{{.*}}pays no copy
  %3 = commfuse.all_to_all %fresh split 0 concat 0 over [[0, 1]] : !x -> !x
  return
}

func.func @unit_dimensions(%x: tensor<1x2500x100xf32>, %pair: tensor<2x1250x100xf32>) {
  // CHECK: [[@LINE+1]]:{{.*}}pays no copy
  %0 = commfuse.all_to_all %x split 1 concat 1 over [[0, 1]] : tensor<1x2500x100xf32> -> tensor<1x2500x100xf32>
  // CHECK: [[@LINE+1]]:{{.*}}pays no copy
  %1 = commfuse.all_to_all %pair split 0 concat 1 over [[0, 1]] : tensor<2x1250x100xf32> -> tensor<1x2500x100xf32>
  return
}

func.func @gather_and_scatter(%x: !x, %half: tensor<10x125x100xf32>) {
  // CHECK-NOT: [[@LINE+1]]:{{.*}}remark
  %0 = commfuse.all_gather %x dim 0 over [[0, 1]] : !x -> !long
  // CHECK: [[@LINE+1]]:{{.*}}Choice=peer, {{.*}}library=28.000, {{.*}}pays 1 copy (concat)
  %1 = commfuse.all_gather %half dim 1 over [[0, 1]] : tensor<10x125x100xf32> -> !x
  // CHECK: [[@LINE+1]]:{{.*}}Choice=peer, {{.*}}library=28.000, {{.*}}pays 1 copy (split)
  %2 = commfuse.reduce_scatter sum %x dim 1 over [[0, 1]] : !x -> tensor<10x125x100xf32>
  return
}
