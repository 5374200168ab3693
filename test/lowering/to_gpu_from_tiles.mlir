// DEFINE: %{chip} = gfx942
// DEFINE: %{lower} = sed s/CHIP/%{chip}/ %s | norm-opt --split-input-file --verify-diagnostics --norm-to-gpu \
// DEFINE:   | FileCheck %s --implicit-check-not=vector.contract

// RUN: %{lower} --check-prefixes=CHECK,MFMA
// REDEFINE: %{chip} = gfx1201
// RUN: %{lower} --check-prefixes=CHECK,WMMA
// REDEFINE: %{chip} = sm_80
// RUN: %{lower} --check-prefixes=CHECK,MMA

#schedule = {target = "CHIP", row_length = 16, alignment = 16, tile_rows = 16, row_waves = 1, key_waves = 1,
    column_waves = 1, wave_keys = 16, stages = 0, workgroups_per_unit = 1}
#product = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
!places = vector<16x16xindex>
!mask = vector<16x16xi1>
!tile = vector<16x16xf16>
!sums = vector<16x16xf32>

// One wave multiplies a matrix of 16 x 16 by its transpose. Each lane loads its part of a row as one vector.
// CHECK-LABEL: gpu.func @product(
// MFMA-SAME:   known_block_size = array<i32: 64, 1, 1>
// MFMA:        vector.load {{.*}} vector<4xf16>
// MFMA:        amdgpu.mfma 16x16x16 {{.*}} vector<4xf32>
// MFMA:        vector.store {{.*}} vector<4xf32>
// WMMA-SAME:   known_block_size = array<i32: 32, 1, 1>
// WMMA:        vector.load {{.*}} vector<8xf16>
// WMMA:        amdgpu.wmma 16x16x16 {{.*}} vector<8xf32>
// MMA-SAME:    known_block_size = array<i32: 32, 1, 1>
// MMA-COUNT-2: nvgpu.mma.sync{{.*}}[16, 8, 16]
// CHECK-NOT:   {{mfma|wmma|mma.sync}}
module { module @kernels attributes {norm.target = "CHIP"} {
  func.func @product(%a: memref<?xf16>, %out: memref<?xf32>, %items: index)
      attributes {norm.kind = "attention", norm.schedule = #schedule} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c16 = arith.constant 16 : index
    %true = arith.constant true
    %zero = arith.constant 0.0 : f32
    scf.for %item = %c0 to %items step %c1 {
      %steps = vector.step : vector<16xindex>
      %down = vector.shape_cast %steps : vector<16xindex> to vector<16x1xindex>
      %across = vector.shape_cast %steps : vector<16xindex> to vector<1x16xindex>
      %rows = vector.broadcast %down : vector<16x1xindex> to !places
      %columns = vector.broadcast %across : vector<1x16xindex> to !places
      %pitch = vector.broadcast %c16 : index to !places
      %starts = arith.muli %rows, %pitch : !places
      %places = arith.addi %starts, %columns : !places
      %all = vector.broadcast %true : i1 to !mask
      %none = ub.poison : !tile
      %left = vector.gather %a[%c0] [%places], %all, %none {alignment = 16, norm.rows}
          : memref<?xf16>, !places, !mask, !tile into !tile
      %right = vector.gather %a[%c0] [%places], %all, %none {alignment = 16, norm.rows}
          : memref<?xf16>, !places, !mask, !tile into !tile
      %zeros = vector.broadcast %zero : f32 to !sums
      %sums = vector.contract #product %left, %right, %zeros : !tile, !tile into !sums
      vector.scatter %out[%c0] [%places], %all, %sums {alignment = 16, norm.rows} : memref<?xf32>, !places, !mask, !sums
    }
    return
  }
} }

// -----

#schedule = {target = "CHIP", row_length = 16, alignment = 16, tile_rows = 16, row_waves = 1, key_waves = 1,
    column_waves = 1, wave_keys = 16, stages = 0, workgroups_per_unit = 1}
#product = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
module { module @kernels attributes {norm.target = "CHIP"} {
  func.func @negative_small_tile(%i: index) attributes {norm.kind = "attention", norm.schedule = #schedule} {
    scf.for %item = %i to %i step %i {
      %tile = ub.poison : vector<4x16xf16>
      %zeros = ub.poison : vector<4x4xf32>
      // expected-error@+1 {{the matrix unit cannot take 4 rows, 4 columns and a k of 16}}
      %sums = vector.contract #product %tile, %tile, %zeros : vector<4x16xf16>, vector<4x16xf16> into vector<4x4xf32>
    }
    return
  }
} }
