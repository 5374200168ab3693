// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-to-vector | FileCheck %s

// Each input is a row program with its schedule. A row of 64 is one chunk: 8 threads with 8 columns each.

#resident = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
#looping = {target = "gfx942", row_length = 0, rows_per_block = 1, threads_per_row = 64, vector_width = 4,
    chunks = 1, resident = false, passes = 2, prefetch = 0, wide_sums = false, alignment = 16}
!x = tensor<?x64xf32>
!row = tensor<?x1xf32>
!any = tensor<?x?xf32>

// The row is loaded once, and its squares contract into the sum.
// CHECK-LABEL: func.func @reduce_and_broadcast(
// CHECK:      %[[X:.*]] = vector.load {{.*}} vector<64xf32>
// CHECK-NEXT: %[[SQUARES:.*]] = math.fma %[[X]], %[[X]],
// CHECK-NEXT: %[[SUM:.*]] = vector.reduction <add>, %[[SQUARES]]
// CHECK:      %[[MEAN:.*]] = arith.divf %[[SUM]], {{.*}} : f32
// CHECK-NEXT: %[[WIDE:.*]] = vector.broadcast %[[MEAN]]
// CHECK-NEXT: arith.divf %[[X]], %[[WIDE]]
// CHECK-NEXT: vector.store
// CHECK-NEXT: memref.store %[[MEAN]]
func.func private @reduce_and_broadcast(%x: !x) -> (!x, !row) attributes {norm.kernel, norm.schedule = #resident} {
  %squares = arith.mulf %x, %x : !x
  %mean = "norm.reduce"(%squares) {kind = "mean"} : (!x) -> !row
  %wide = "norm.broadcast"(%mean) : (!row) -> !x
  %y = arith.divf %x, %wide : !x
  return %y, %mean : !x, !row
}

// Each pass has a loop over whole chunks, and one over the masked rest. An integer maximum keeps a NaN.
// CHECK-LABEL: func.func @looping(
// CHECK:     scf.for {{.*}} -> (vector<256xf32>)
// CHECK-NEXT:  vector.load
// CHECK:     scf.for {{.*}} -> (vector<256xf32>)
// CHECK:       vector.maskedload
// CHECK-NOT: store
// CHECK:     vector.reduction <maxui>
// CHECK:     scf.for
// CHECK:       vector.store
// CHECK:     scf.for
// CHECK:       vector.maskedstore
func.func private @looping(%x: !any) -> !any attributes {norm.kernel, norm.schedule = #looping} {
  %amax = "norm.reduce"(%x) {kind = "amax"} : (!any) -> !row
  %wide = "norm.broadcast"(%amax) : (!row) -> !any
  %y = arith.divf %x, %wide : !any
  return %y : !any
}

// CHECK-LABEL: func.func @groups(
// CHECK: %[[GROUPS:.*]] = vector.shape_cast {{.*}} to vector<4x16xi32>
// CHECK: vector.multi_reduction <maxui>, %[[GROUPS]], {{.*}} [1]
// CHECK: vector.broadcast {{.*}} vector<4x1xf32> to vector<4x16xf32>
// CHECK: vector.scatter {{.*}} vector<4xf32>
func.func private @groups(%x: !x) -> (!x, tensor<?x4xf32>) attributes {norm.kernel, norm.schedule = #resident} {
  %amax = "norm.reduce"(%x) {kind = "amax", group_size = 16} : (!x) -> tensor<?x4xf32>
  %wide = "norm.broadcast"(%amax) {group_size = 16} : (tensor<?x4xf32>) -> !x
  %y = arith.divf %x, %wide : !x
  return %y, %amax : !x, tensor<?x4xf32>
}

// A partner is read from memory again, and the position is clamped to the table.
// CHECK-LABEL: func.func @rope(
// CHECK:      %[[X_ROW:.*]] = memref.reinterpret_cast %arg0
// CHECK:      %[[AT:.*]] = memref.load
// CHECK:      %[[PARTNER:.*]] = vector.gather %[[X_ROW]]{{.*}}norm.window
// CHECK:      %[[ROW:.*]] = arith.index_cast %[[AT]]
// CHECK-NEXT: arith.cmpi slt, %[[ROW]], %c0
// CHECK-NEXT: arith.cmpi sgt, %[[ROW]],
// CHECK:      %[[TABLE_ROW:.*]] = memref.reinterpret_cast %arg1
// CHECK:      %[[SIN:.*]] = vector.gather %[[TABLE_ROW]]
// CHECK-NEXT: math.fma %[[PARTNER]], %[[SIN]],
func.func private @rope(%x: !x, %table: tensor<?x32xf32>, %at: tensor<?x1xi32>) -> !x
    attributes {norm.kernel, norm.schedule = #resident} {
  %sin = "norm.gather"(%table, %at) {columns = affine_map<(c) -> (c mod 32)>}
      : (tensor<?x32xf32>, tensor<?x1xi32>) -> !x
  %partner = "norm.gather"(%x) {columns = affine_map<(c) -> ((c + 32) mod 64)>} : (!x) -> !x
  %y = math.fma %partner, %sin, %x : !x
  return %y : !x
}

// CHECK-LABEL: func.func @column(
// CHECK: vector.step : vector<64xindex>
// CHECK: arith.addi {{.*}} : vector<64xi32>
func.func private @column(%x: tensor<?x64xi32>) -> tensor<?x64xi32> attributes {norm.kernel, norm.schedule = #resident} {
  %column = "norm.column"() : () -> tensor<64xi32>
  %wide = "norm.broadcast"(%column) : (tensor<64xi32>) -> tensor<?x64xi32>
  %y = arith.addi %x, %wide : tensor<?x64xi32>
  return %y : tensor<?x64xi32>
}

// Codes are stored as bytes, and two 4-bit codes share one.
// CHECK-LABEL: func.func @codes(
// CHECK-SAME: memref<i8>, %{{.*}}: memref<i8>
// CHECK:      %[[FP8:.*]] = arith.bitcast {{.*}} vector<64xf8E4M3FN> to vector<64xi8>
// CHECK-NEXT: vector.store %[[FP8]], {{.*}}alignment = 8
// CHECK:      %[[FP4:.*]] = vector.bitcast {{.*}} vector<64xf4E2M1FN> to vector<32xi8>
// CHECK:      vector.store %[[FP4]], {{.*}}alignment = 4
func.func private @codes(%x: !x) -> (tensor<?x64xf8E4M3FN>, tensor<?x64xf4E2M1FN>)
    attributes {norm.kernel, norm.schedule = #resident} {
  %fp8 = arith.truncf %x {norm.in_range} : !x to tensor<?x64xf8E4M3FN>
  %fp4 = arith.truncf %x {norm.in_range} : !x to tensor<?x64xf4E2M1FN>
  return %fp8, %fp4 : tensor<?x64xf8E4M3FN>, tensor<?x64xf4E2M1FN>
}

// A slot outside the cache masks off the whole row.
// CHECK-LABEL: func.func @store(
// CHECK:      %[[SLOT:.*]] = arith.index_cast
// CHECK:      arith.cmpi sge, %[[SLOT]], %c0
// CHECK-NEXT: arith.cmpi slt, %[[SLOT]],
// CHECK-NEXT: %[[INSIDE:.*]] = arith.andi
// CHECK:      %[[COUNT:.*]] = arith.select %[[INSIDE]], %c64, %c0
// CHECK-NEXT: %[[MASK:.*]] = vector.create_mask %[[COUNT]]
// CHECK-NEXT: vector.scatter {{.*}}, %[[MASK]], {{.*}}norm.run
func.func private @store(%x: !x, %cache: !x, %slots: tensor<?x1xi32>) -> !x
    attributes {norm.kernel, norm.schedule = #resident} {
  %new = "norm.store"(%x, %cache, %slots) : (!x, !x, tensor<?x1xi32>) -> !x
  return %new : !x
}

!parts = tensor<64x?xf32, "partial_sums">
// The sums stay in registers while the kernel loops over its slice.
// CHECK-LABEL: func.func @sum_rows(
// CHECK:     %[[SUMS:.*]] = scf.for {{.*}} -> (vector<64xf32>)
// CHECK-NOT:   store
// CHECK:       scf.yield
// CHECK:     vector.store %[[SUMS]]
func.func private @sum_rows(%x: !x) -> !parts attributes {norm.kernel, norm.schedule = #resident} {
  %parts = "norm.sum_rows"(%x) : (!x) -> !parts
  return %parts : !parts
}

!group = tensor<?x1x4x64xf32>
!moment = tensor<?x1x4x1xf32>
// Each thread reads the mean of one row. A second sum corrects the first.
// CHECK-LABEL: func.func @pool(
// CHECK:         vector.gather {{.*}} into vector<8xf32>
// CHECK-COUNT-2: vector.reduction <add>, {{.*}} : vector<8xf32>
func.func private @pool(%x: !group, %means: !moment, %variances: !moment) -> !group
    attributes {norm.kernel, norm.schedule = #resident} {
  %mean = "norm.pool"(%means, %variances) {kind = "mean"} : (!moment, !moment) -> !moment
  %wide = "norm.broadcast"(%mean) : (!moment) -> !group
  %y = arith.subf %x, %wide : !group
  return %y : !group
}

// -----

// The second launch of a sum over rows adds up the slices.
// CHECK-LABEL: func.func @sum_slices(
// CHECK: vector.reduction <add>
// CHECK: memref.store
#schedule = {target = "gfx942", row_length = 0, rows_per_block = 1, threads_per_row = 64, vector_width = 1,
    chunks = 1, resident = false, passes = 2, prefetch = 0, wide_sums = false, alignment = 4}
!parts = tensor<64x?xf32, "partial_sums">
func.func private @sum_slices(%parts: !parts) -> tensor<64xf32> attributes {norm.kernel, norm.schedule = #schedule} {
  %sum = "norm.reduce"(%parts) {kind = "sum"} : (!parts) -> tensor<64xf32>
  return %sum : tensor<64xf32>
}

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
!x = tensor<?x32xf32>
// expected-error@+1 {{bad norm.schedule: row_length must be 32 here, but is 64}}
func.func private @negative_other_length(%x: !x) -> !x attributes {norm.kernel, norm.schedule = #schedule} {
  %y = arith.negf %x : !x
  return %y : !x
}

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
!x = tensor<?x64xf32>
func.func private @negative_layer_op(%x: !x) -> !x attributes {norm.kernel, norm.schedule = #schedule} {
  // expected-error@+1 {{run --norm-decompose first}}
  %y = "norm.rotate"(%x) : (!x) -> !x
  return %y : !x
}

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
!x = tensor<?x64xf32>
func.func private @negative_unknown_op(%x: !x) -> !x attributes {norm.kernel, norm.schedule = #schedule} {
  // expected-error@+1 {{a row program cannot hold 'math.sin'}}
  %y = math.sin %x : !x
  return %y : !x
}

// -----

// The two kernels of attention. A page's number is read, and the probabilities are rounded to v's type.
// CHECK-LABEL: func.func @splits(
// CHECK: memref.load {{.*}} memref<i32
// CHECK: vector.contract {{.*}} : vector<16x32xf16>, vector<16x32xf16> into vector<16x16xf32>
// CHECK: %[[P:[0-9]+]] = arith.truncf {{.*}} to vector<16x16xf16>
// CHECK: vector.contract {{.*}} %[[P]], {{.*}} into vector<16x32xf32>
// CHECK-LABEL: func.func @merge(
// CHECK:     math.exp2
// CHECK-NOT: vector.contract
#tiles = {target = "gfx942", row_length = 32, alignment = 16, tile_rows = 16, row_waves = 1, key_waves = 1,
    column_waves = 1, wave_keys = 16, stages = 0, workgroups_per_unit = 1}
#vectors = {target = "gfx942", row_length = 32, alignment = 16, vector_width = 4, chunks = 1}
!q = tensor<?x1x4x32xf16>
!cache = tensor<?x16x1x32xf16>
!parts = tensor<?x1x4x36x?xf32, "partial_sums">
func.func private @splits(%q: !q, %k: !cache, %v: !cache, %table: tensor<?x?xi32>) -> (!parts, !q)
    attributes {norm.kernel, norm.kind = "attention", norm.schedule = #tiles} {
  %pages = "norm.pages"(%table) : (tensor<?x?xi32>) -> !norm.modifier
  %r:2 = "norm.split_attention"(%q, %k, %v, %pages) : (!q, !cache, !cache, !norm.modifier) -> (!parts, !q)
  return %r#0, %r#1 : !parts, !q
}
func.func private @merge(%parts: !parts, %out: !q) -> !q
    attributes {norm.kernel, norm.kind = "merge", norm.schedule = #vectors} {
  %new = "norm.merge"(%parts, %out) : (!parts, !q) -> !q
  return %new : !q
}
