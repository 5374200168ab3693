module {
  func.func private @f_kernel(tensor<?x1024xbf16>, tensor<?x1024xbf16>, tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>) attributes {norm.kernel}
  func.func @f(%arg0: tensor<?x1024xbf16>, %arg1: tensor<?x1024xbf16>, %arg2: tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>) {
    %0:3 = call @f_kernel(%arg0, %arg1, %arg2) : (tensor<?x1024xbf16>, tensor<?x1024xbf16>, tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>)
    return %0#0, %0#1, %0#2 : tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>
  }
  module @kernels attributes {norm.target = "gfx942"} {
    func.func @f_kernel(%arg0: memref<bf16>, %arg1: memref<bf16>, %arg2: memref<bf16>, %arg3: memref<i8>, %arg4: memref<f32>, %arg5: memref<bf16>, %arg6: index, %arg7: index, %arg8: index, %arg9: index, %arg10: index, %arg11: index, %arg12: index) attributes {norm.schedule = {alignment = 16 : i64, backwards = false, cache_hint = "none", chunks = 2 : i64, passes = 1 : i64, prefetch = 3 : i64, resident = true, row_length = 1024 : i64, rows_per_block = 4 : i64, target = "gfx942", threads_per_row = 64 : i64, vector_width = 8 : i64, waves_per_eu = 0 : i64, wide_sums = false}} {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      scf.for %arg13 = %c0 to %arg6 step %c1 {
        %c1024 = arith.constant 1024 : index
        %c512 = arith.constant 512 : index
        %0 = arith.muli %arg13, %arg7 : index
        %1 = arith.addi %c0, %0 : index
        %2 = arith.divui %c1024, %c1 : index
        %reinterpret_cast = memref.reinterpret_cast %arg0 to offset: [%1], sizes: [%2], strides: [1] : memref<bf16> to memref<?xbf16, strided<[1], offset: ?>>
        %3 = arith.muli %arg13, %arg8 : index
        %4 = arith.addi %c0, %3 : index
        %reinterpret_cast_0 = memref.reinterpret_cast %arg1 to offset: [%4], sizes: [%2], strides: [1] : memref<bf16> to memref<?xbf16, strided<[1], offset: ?>>
        %reinterpret_cast_1 = memref.reinterpret_cast %arg2 to offset: [%c0], sizes: [%2], strides: [1] : memref<bf16> to memref<?xbf16, strided<[1], offset: ?>>
        %5 = arith.muli %arg13, %arg9 : index
        %6 = arith.addi %c0, %5 : index
        %reinterpret_cast_2 = memref.reinterpret_cast %arg3 to offset: [%6], sizes: [%2], strides: [1] : memref<i8> to memref<?xi8, strided<[1], offset: ?>>
        %7 = arith.muli %arg13, %arg10 : index
        %8 = arith.addi %c0, %7 : index
        %c128 = arith.constant 128 : index
        %9 = arith.divui %c1024, %c128 : index
        %10 = arith.subi %9, %c1 : index
        %11 = arith.muli %10, %arg11 : index
        %12 = arith.addi %11, %c1 : index
        %reinterpret_cast_3 = memref.reinterpret_cast %arg4 to offset: [%8], sizes: [%12], strides: [1] : memref<f32> to memref<?xf32, strided<[1], offset: ?>>
        %13 = arith.muli %arg13, %arg12 : index
        %14 = arith.addi %c0, %13 : index
        %reinterpret_cast_4 = memref.reinterpret_cast %arg5 to offset: [%14], sizes: [%2], strides: [1] : memref<bf16> to memref<?xbf16, strided<[1], offset: ?>>
        %cst = arith.constant 9.99999997E-7 : f32
        %cst_5 = arith.constant 1.000000e+00 : f32
        %cst_6 = arith.constant 0.00416666688 : f32
        %cst_7 = arith.constant 7.88860905E-31 : f32
        %cst_8 = arith.constant -0.000000e+00 : f32
        %15 = vector.broadcast %cst_8 : f32 to vector<512xf32>
        %16 = vector.load %reinterpret_cast[%c0] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %17 = vector.load %reinterpret_cast_0[%c0] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %18 = vector.load %reinterpret_cast[%c512] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %19 = vector.load %reinterpret_cast_0[%c512] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %20 = vector.load %reinterpret_cast_1[%c0] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %21 = vector.load %reinterpret_cast_1[%c512] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %22 = arith.extf %16 : vector<512xbf16> to vector<512xf32>
        %23 = arith.extf %17 : vector<512xbf16> to vector<512xf32>
        %24 = arith.addf %22, %23 : vector<512xf32>
        %25 = arith.truncf %24 {norm.short_nan} : vector<512xf32> to vector<512xbf16>
        %26 = arith.extf %25 : vector<512xbf16> to vector<512xf32>
        %27 = math.fma %26, %26, %15 : vector<512xf32>
        vector.store %25, %reinterpret_cast_4[%c0] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %28 = arith.extf %18 : vector<512xbf16> to vector<512xf32>
        %29 = arith.extf %19 : vector<512xbf16> to vector<512xf32>
        %30 = arith.addf %28, %29 : vector<512xf32>
        %31 = arith.truncf %30 {norm.short_nan} : vector<512xf32> to vector<512xbf16>
        %32 = arith.extf %31 : vector<512xbf16> to vector<512xf32>
        %33 = math.fma %32, %32, %27 : vector<512xf32>
        vector.store %31, %reinterpret_cast_4[%c512] {alignment = 16 : i64} : memref<?xbf16, strided<[1], offset: ?>>, vector<512xbf16>
        %34 = vector.reduction <add>, %33 : vector<512xf32> into f32
        %35 = arith.index_castui %c1024 : index to i32
        %36 = arith.uitofp %35 : i32 to f32
        %37 = arith.divf %34, %36 : f32
        %38 = arith.addf %37, %cst : f32
        %39 = math.rsqrt %38 {norm.normal} : f32
        %40 = arith.extf %20 : vector<512xbf16> to vector<512xf32>
        %41 = vector.broadcast %cst_5 : f32 to vector<512xf32>
        %42 = arith.addf %40, %41 : vector<512xf32>
        %43 = arith.mulf %26, %42 : vector<512xf32>
        %44 = vector.broadcast %cst_5 : f32 to vector<4xf32>
        %45 = math.absf %43 : vector<512xf32>
        %46 = vector.shape_cast %45 : vector<512xf32> to vector<4x128xf32>
        %cst_9 = arith.constant 0.000000e+00 : f32
        %47 = vector.broadcast %cst_9 : f32 to vector<4xf32>
        %48 = vector.multi_reduction <maxnumf>, %46, %47 [1] : vector<4x128xf32> to vector<4xf32>
        %49 = vector.broadcast %39 : f32 to vector<4xf32>
        %50 = arith.mulf %48, %49 : vector<4xf32>
        %51 = vector.broadcast %cst_7 : f32 to vector<4xf32>
        %52 = arith.cmpf olt, %50, %51 : vector<4xf32>
        %53 = vector.broadcast %cst_6 : f32 to vector<4xf32>
        %54 = arith.mulf %50, %53 : vector<4xf32>
        %55 = arith.select %52, %44, %54 : vector<4xi1>, vector<4xf32>
        %56 = arith.divf %44, %55 {norm.normal} : vector<4xf32>
        %57 = arith.mulf %56, %49 : vector<4xf32>
        %58 = vector.shape_cast %57 : vector<4xf32> to vector<4x1xf32>
        %59 = vector.broadcast %58 : vector<4x1xf32> to vector<4x128xf32>
        %60 = vector.shape_cast %59 : vector<4x128xf32> to vector<512xf32>
        %61 = arith.mulf %43, %60 : vector<512xf32>
        %62 = arith.truncf %61 : vector<512xf32> to vector<512xf8E4M3FNUZ>
        %63 = arith.bitcast %62 : vector<512xf8E4M3FNUZ> to vector<512xi8>
        vector.store %63, %reinterpret_cast_2[%c0] {alignment = 8 : i64} : memref<?xi8, strided<[1], offset: ?>>, vector<512xi8>
        %64 = arith.divui %c0, %c128 : index
        %65 = vector.step : vector<4xindex>
        %66 = vector.broadcast %64 : index to vector<4xindex>
        %67 = arith.addi %65, %66 : vector<4xindex>
        %68 = vector.broadcast %arg11 : index to vector<4xindex>
        %69 = arith.muli %67, %68 : vector<4xindex>
        %70 = arith.divui %c512, %c128 : index
        %71 = vector.create_mask %70 : vector<4xi1>
        vector.scatter %reinterpret_cast_3[%c0] [%69], %71, %55 : memref<?xf32, strided<[1], offset: ?>>, vector<4xindex>, vector<4xi1>, vector<4xf32>
        %72 = arith.extf %21 : vector<512xbf16> to vector<512xf32>
        %73 = arith.addf %72, %41 : vector<512xf32>
        %74 = arith.mulf %32, %73 : vector<512xf32>
        %75 = math.absf %74 : vector<512xf32>
        %76 = vector.shape_cast %75 : vector<512xf32> to vector<4x128xf32>
        %77 = vector.multi_reduction <maxnumf>, %76, %47 [1] : vector<4x128xf32> to vector<4xf32>
        %78 = arith.mulf %77, %49 : vector<4xf32>
        %79 = arith.cmpf olt, %78, %51 : vector<4xf32>
        %80 = arith.mulf %78, %53 : vector<4xf32>
        %81 = arith.select %79, %44, %80 : vector<4xi1>, vector<4xf32>
        %82 = arith.divf %44, %81 {norm.normal} : vector<4xf32>
        %83 = arith.mulf %82, %49 : vector<4xf32>
        %84 = vector.shape_cast %83 : vector<4xf32> to vector<4x1xf32>
        %85 = vector.broadcast %84 : vector<4x1xf32> to vector<4x128xf32>
        %86 = vector.shape_cast %85 : vector<4x128xf32> to vector<512xf32>
        %87 = arith.mulf %74, %86 : vector<512xf32>
        %88 = arith.truncf %87 : vector<512xf32> to vector<512xf8E4M3FNUZ>
        %89 = arith.bitcast %88 : vector<512xf8E4M3FNUZ> to vector<512xi8>
        vector.store %89, %reinterpret_cast_2[%c512] {alignment = 8 : i64} : memref<?xi8, strided<[1], offset: ?>>, vector<512xi8>
        %90 = vector.broadcast %70 : index to vector<4xindex>
        %91 = arith.addi %65, %90 : vector<4xindex>
        %92 = arith.muli %91, %68 : vector<4xindex>
        vector.scatter %reinterpret_cast_3[%c0] [%92], %71, %81 : memref<?xf32, strided<[1], offset: ?>>, vector<4xindex>, vector<4xi1>, vector<4xf32>
      }
      return
    }
  }
}
