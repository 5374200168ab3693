// RUN: norm-opt %s --norm-fuse | FileCheck %s --check-prefix=FUSED
// RUN: norm-opt %attention --norm-fuse --norm-split-sums | FileCheck %s --check-prefix=SPLIT
// RUN: %fails norm-opt %attention --norm-fuse --norm-schedule 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: %fails norm-opt %attention --norm-to-linalg 2>&1 | FileCheck %s --check-prefix=LINALG
// EARLY: error: --norm-schedule needs attention to be split; run --norm-split-sums first
// LINALG: error: --norm-to-linalg cannot express 'norm.

// DEFINE: %{split} = norm-opt %attention --norm-fuse --norm-split-sums
// RUN: %{split} --norm-schedule=target=gfx942 | FileCheck %s --check-prefix=DIRECT -DWAVES=4
// RUN: %{split} --norm-schedule=target=sm_90 | FileCheck %s --check-prefix=DIRECT -DWAVES=8
// RUN: %{split} --norm-schedule=target=gfx950 | FileCheck %s --check-prefix=STAGED
// RUN: %{split} --norm-schedule='target=gfx942 tile-rows=64' | FileCheck %s --check-prefix=TALL
// RUN: %fails %{split} --norm-schedule=target=gfx1030 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: error: gfx1030 has no matrix unit that we use

// SPLIT-LABEL: func.func private @decode_kernel_splits(
// SPLIT-SAME: -> (tensor<?x1x32x132x?xf32, "partial_sums">, tensor<?x1x32x128xbf16>) {{.*}} norm.kind = "attention"
// SPLIT-NEXT: "norm.pages"
// SPLIT-NEXT: "norm.lengths"
// SPLIT-NEXT: "norm.split_attention"
// SPLIT-LABEL: func.func private @decode_kernel_merge(
// SPLIT-SAME: norm.kind = "merge"
// SPLIT-NEXT: "norm.merge"(%arg0, %arg1)
// SPLIT-LABEL: func.func private @decode_kernel(
// SPLIT-NEXT: %[[PARTS:.*]]:2 = call @decode_kernel_splits
// SPLIT-NEXT: call @decode_kernel_merge(%[[PARTS]]#0, %[[PARTS]]#1)

// The four heads of a KV head are one tile, whose keys four waves share.
// DIRECT: key_waves = [[WAVES]] {{.*}} stages = 0 {{.*}} tile_rows = 4 :
// STAGED: key_waves = 4 {{.*}} stages = {{[12]}} {{.*}} tile_rows = 4 :
// TALL: key_waves = 1 {{.*}} row_waves = 4 {{.*}} tile_rows = 64 :

!x = tensor<?x?x2x16xbf16>

// Attention takes its modifiers into its kernel, and nothing else.
// FUSED: func.func private {{.*}} {norm.kernel}
// FUSED-NEXT: "norm.rmsnorm"
// FUSED-NEXT: return
// FUSED: func.func private {{.*}} {norm.kernel}
// FUSED-NEXT: "norm.lengths"
// FUSED-NEXT: "norm.attention"
// FUSED-NEXT: return
func.func @f(%q: !x, %k: !x, %n: tensor<?xi32>) -> !x {
  %lengths = "norm.lengths"(%n) : (tensor<?xi32>) -> !norm.modifier
  %normed = "norm.rmsnorm"(%q) {eps = 1.0e-6 : f32} : (!x) -> !x
  %out = "norm.attention"(%normed, %k, %k, %lengths) : (!x, !x, !x, !norm.modifier) -> !x
  return %out : !x
}
