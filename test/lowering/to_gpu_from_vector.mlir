// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-to-gpu | FileCheck %s

// A vector here is a whole chunk, and the last op of a kernel is its loop over rows.

#wide = {target = "gfx942", row_length = 512, rows_per_block = 1, threads_per_row = 128, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
#narrow = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
#ragged = {target = "gfx942", row_length = 61, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 4}
!row = memref<?xf32>

// CHECK: gpu.module @kernels attributes {norm.target = "gfx942"}
module { module @kernels attributes {norm.target = "gfx942"} {
  // Adjacent reductions share a barrier, and one thread stores a scalar.
  // CHECK-LABEL: gpu.func @two_waves(
  // CHECK-SAME:    #gpu.address_space<global>
  // CHECK-SAME:    workgroup({{.*}}memref<2xf32, {{.*}}memref<2xi32,
  // CHECK-SAME:    known_block_size = array<i32: 128, 1, 1>
  // CHECK:       %[[THREAD:.*]] = gpu.thread_id x
  // CHECK:       %[[ROW:.*]] = gpu.block_id x
  // CHECK:       arith.muli %[[THREAD]], %c4
  // CHECK:       vector.load {{.*}} vector<4xf32>
  // CHECK:       gpu.subgroup_reduce {{ *}}add {{.*}} cluster(size = 64)
  // CHECK-NEXT:  gpu.subgroup_reduce {{ *}}maxui {{.*}} cluster(size = 64)
  // CHECK:       gpu.barrier
  // CHECK-NOT:   gpu.barrier
  // CHECK:       %[[FIRST:.*]] = arith.cmpi eq, %[[THREAD]], %c0
  // CHECK-NEXT:  scf.if %[[FIRST]]
  // CHECK-NEXT:    memref.store %{{.*}}[%[[ROW]]]
  func.func @two_waves(%x: !row, %sums: !row, %maxima: memref<?xi32>, %rows: index) attributes {norm.schedule = #wide} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %values = vector.load %x[%c0] : !row, vector<512xf32>
      %bits = arith.bitcast %values : vector<512xf32> to vector<512xi32>
      %sum = vector.reduction <add>, %values : vector<512xf32> into f32
      %most = vector.reduction <maxui>, %bits : vector<512xi32> into i32
      memref.store %sum, %sums[%row] : !row
      memref.store %most, %maxima[%row] : memref<?xi32>
    }
    return
  }

  // CHECK-LABEL: gpu.func @negative_short_rows_have_no_barrier(
  // CHECK-NOT:   workgroup
  // CHECK:       %[[INSIDE:.*]] = arith.cmpi slt, %{{.*}}, %arg1
  // CHECK-NEXT:  scf.if %[[INSIDE]]
  // CHECK:         gpu.subgroup_reduce {{ *}}add {{.*}} cluster(size = 8)
  // CHECK-NOT:   gpu.barrier
  func.func @negative_short_rows_have_no_barrier(%x: !row, %rows: index) attributes {norm.schedule = #narrow} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %values = vector.load %x[%c0] : !row, vector<64xf32>
      %sum = vector.reduction <add>, %values : vector<64xf32> into f32
      memref.store %sum, %x[%row] : !row
    }
    return
  }

  // Only the thread that has the row's end goes element by element.
  // CHECK-LABEL: gpu.func @masks(
  // CHECK:      scf.if %[[WHOLE:.*]] -> (vector<8xf32>)
  // CHECK-NEXT:   vector.load
  // CHECK:      else
  // CHECK-NEXT:   vector.maskedload
  // CHECK:      scf.if %[[WHOLE]] {
  // CHECK-NEXT:   vector.store
  // CHECK-NEXT: else
  // CHECK-NEXT:   vector.maskedstore
  func.func @masks(%x: !row, %y: !row, %rows: index) attributes {norm.schedule = #ragged} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %mask = vector.constant_mask [61] : vector<64xi1>
      %none = ub.poison : vector<64xf32>
      %values = vector.maskedload %x[%c0], %mask, %none : !row, vector<64xi1>, vector<64xf32> into vector<64xf32>
      vector.maskedstore %y[%c0], %mask, %values : !row, vector<64xi1>, vector<64xf32>
    }
    return
  }

  // Two threads share a group of 16. Both keep its value, and the first stores it.
  // CHECK-LABEL: gpu.func @groups(
  // CHECK:      gpu.subgroup_reduce {{ *}}maxui {{.*}} cluster(size = 2)
  // CHECK:      vector.shuffle {{.*}} [0, 0, 0, 0, 0, 0, 0, 0] : vector<1xi32>
  // CHECK:      arith.remui %{{.*}}, %c2
  // CHECK:      scf.if
  // CHECK:        memref.store
  func.func @groups(%x: memref<?xi32>, %scales: memref<?xi32>, %rows: index) attributes {norm.schedule = #narrow} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %values = vector.load %x[%c0] : memref<?xi32>, vector<64xi32>
      %groups = vector.shape_cast %values : vector<64xi32> to vector<4x16xi32>
      %zeros = arith.constant dense<0> : vector<4xi32>
      %most = vector.multi_reduction <maxui>, %groups, %zeros [1] : vector<4x16xi32> to vector<4xi32>
      %column = vector.shape_cast %most : vector<4xi32> to vector<4x1xi32>
      %repeated = vector.broadcast %column : vector<4x1xi32> to vector<4x16xi32>
      %spread = vector.shape_cast %repeated : vector<4x16xi32> to vector<64xi32>
      vector.store %spread, %x[%c0] : memref<?xi32>, vector<64xi32>
      %places = vector.step : vector<4xindex>
      %all = vector.constant_mask [4] : vector<4xi1>
      vector.scatter %scales[%c0] [%places], %all, %most : memref<?xi32>, vector<4xindex>, vector<4xi1>, vector<4xi32>
    }
    return
  }

  // An interleaved rope's partners lie in one vector, so they take one load and a shuffle. A cache's row is
  // stored in runs of adjacent columns.
  // CHECK-LABEL: gpu.func @rope_into_a_cache(
  // CHECK:      %[[WINDOW:.*]] = vector.load {{.*}} vector<8xf32>
  // CHECK-NEXT: vector.shuffle %[[WINDOW]], %[[WINDOW]] [1, 0, 3, 2, 5, 4, 7, 6]
  // CHECK-NOT:  memref.
  // CHECK-COUNT-2: vector.store {{.*}}norm.run{{.*}} vector<4xf32>
  // CHECK-NOT:  store
  func.func @rope_into_a_cache(%x: !row, %cache: !row, %rows: index) attributes {norm.schedule = #narrow} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %columns = vector.step : vector<64xindex>
      %ones = arith.constant dense<1> : vector<64xindex>
      %others = arith.xori %columns, %ones : vector<64xindex>
      %all = vector.constant_mask [64] : vector<64xi1>
      %none = ub.poison : vector<64xf32>
      %partners = vector.gather %x[%c0] [%others], %all, %none
          {norm.window = {alignment = 16, shuffle = array<i32: 1, 0, 3, 2, 5, 4, 7, 6>}}
          : !row, vector<64xindex>, vector<64xi1>, vector<64xf32> into vector<64xf32>
      vector.scatter %cache[%c0] [%columns], %all, %partners {norm.run = {alignment = 16, length = 4}}
          : !row, vector<64xindex>, vector<64xi1>, vector<64xf32>
    }
    return
  }

  // CHECK-LABEL: gpu.func @negative_a_gather_without_a_window(
  // CHECK-COUNT-8: memref.load
  // CHECK:         arith.truncf {{.*}} vector<8xf32> to vector<8xf4E2M1FN>
  // CHECK-NEXT:    vector.bitcast {{.*}} to vector<4xi8>
  func.func @negative_a_gather_without_a_window(%x: !row, %codes: memref<?xi8>, %rows: index)
      attributes {norm.schedule = #narrow} {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    scf.for %row = %c0 to %rows step %c1 {
      %columns = vector.step : vector<64xindex>
      %all = vector.constant_mask [64] : vector<64xi1>
      %none = ub.poison : vector<64xf32>
      %values = vector.gather %x[%c0] [%columns], %all, %none
          : !row, vector<64xindex>, vector<64xi1>, vector<64xf32> into vector<64xf32>
      %fp4 = arith.truncf %values : vector<64xf32> to vector<64xf4E2M1FN>
      %bytes = vector.bitcast %fp4 : vector<64xf4E2M1FN> to vector<32xi8>
      vector.store %bytes, %codes[%c0] : memref<?xi8>, vector<32xi8>
    }
    return
  }
} }

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
module { module @kernels attributes {norm.target = "gfx942"} {
  func.func @negative_uneven_vector(%x: memref<?xf32>, %i: index) attributes {norm.schedule = #schedule} {
    scf.for %row = %i to %i step %i {
      // expected-error@+1 {{cannot spread vector<12xf32> over 8 threads}}
      %values = vector.load %x[%i] : memref<?xf32>, vector<12xf32>
    }
    return
  }
} }

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
module { module @kernels attributes {norm.target = "gfx942"} {
  func.func @negative_shuffle(%x: memref<?xf32>, %i: index) attributes {norm.schedule = #schedule} {
    scf.for %row = %i to %i step %i {
      %values = vector.load %x[%i] : memref<?xf32>, vector<64xf32>
      // expected-error@+1 {{cannot spread 'vector.shuffle' over threads}}
      %pair = vector.shuffle %values, %values [1, 0] : vector<64xf32>, vector<64xf32>
    }
    return
  }
} }

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
module { module @kernels attributes {norm.target = "gfx942"} {
  func.func @negative_product(%x: memref<?xf32>, %i: index) attributes {norm.schedule = #schedule} {
    scf.for %row = %i to %i step %i {
      %values = vector.load %x[%i] : memref<?xf32>, vector<64xf32>
      // expected-error@+1 {{only by add, maxui and or}}
      %product = vector.reduction <mul>, %values : vector<64xf32> into f32
    }
    return
  }
} }

// -----

#schedule = {target = "gfx942", row_length = 64, rows_per_block = 8, threads_per_row = 8, vector_width = 8,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
module { module @kernels attributes {norm.target = "gfx942"} {
  // expected-error@+1 {{a kernel must end in its loop over rows}}
  func.func @negative_no_loop() attributes {norm.schedule = #schedule} {
    return
  }
} }

// -----

// expected-error@+1 {{--norm-to-gpu replaces the kernels' module, so put it inside another}}
module @negative_outermost attributes {norm.target = "gfx942"} {}
