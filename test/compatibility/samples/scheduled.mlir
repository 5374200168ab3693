module {
  func.func private @f_kernel(%arg0: tensor<?x1024xbf16>, %arg1: tensor<?x1024xbf16>, %arg2: tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>) attributes {norm.kernel, norm.schedule = {alignment = 16 : i64, backwards = false, cache_hint = "none", chunks = 2 : i64, passes = 1 : i64, prefetch = 3 : i64, resident = true, row_length = 1024 : i64, rows_per_block = 4 : i64, target = "gfx942", threads_per_row = 64 : i64, vector_width = 8 : i64, waves_per_eu = 0 : i64, wide_sums = false}} {
    %0 = arith.extf %arg0 : tensor<?x1024xbf16> to tensor<?x1024xf32>
    %1 = arith.extf %arg1 : tensor<?x1024xbf16> to tensor<?x1024xf32>
    %2 = arith.addf %0, %1 : tensor<?x1024xf32>
    %3 = arith.truncf %2 : tensor<?x1024xf32> to tensor<?x1024xbf16>
    %4 = arith.extf %3 : tensor<?x1024xbf16> to tensor<?x1024xf32>
    %5 = arith.extf %arg2 : tensor<1024xbf16> to tensor<1024xf32>
    %6 = arith.mulf %4, %4 : tensor<?x1024xf32>
    %7 = "norm.reduce"(%6) {kind = "mean"} : (tensor<?x1024xf32>) -> tensor<?x1xf32>
    %cst = arith.constant 9.99999997E-7 : f32
    %8 = "norm.broadcast"(%cst) : (f32) -> tensor<?x1xf32>
    %9 = arith.addf %7, %8 : tensor<?x1xf32>
    %10 = math.rsqrt %9 {norm.normal} : tensor<?x1xf32>
    %cst_0 = arith.constant 1.000000e+00 : f32
    %11 = "norm.broadcast"(%cst_0) : (f32) -> tensor<1024xf32>
    %12 = arith.addf %5, %11 : tensor<1024xf32>
    %13 = "norm.broadcast"(%12) : (tensor<1024xf32>) -> tensor<?x1024xf32>
    %14 = arith.mulf %4, %13 : tensor<?x1024xf32>
    %15 = "norm.reduce"(%14) {group_size = 128 : i64, kind = "amaxnum"} : (tensor<?x1024xf32>) -> tensor<?x8xf32>
    %16 = "norm.broadcast"(%10) : (tensor<?x1xf32>) -> tensor<?x8xf32>
    %17 = arith.mulf %15, %16 : tensor<?x8xf32>
    %cst_1 = arith.constant 0.00416666688 : f32
    %18 = "norm.broadcast"(%cst_1) : (f32) -> tensor<?x8xf32>
    %19 = arith.mulf %17, %18 : tensor<?x8xf32>
    %cst_2 = arith.constant 7.88860905E-31 : f32
    %20 = "norm.broadcast"(%cst_2) : (f32) -> tensor<?x8xf32>
    %21 = arith.cmpf olt, %17, %20 : tensor<?x8xf32>
    %22 = "norm.broadcast"(%cst_0) : (f32) -> tensor<?x8xf32>
    %23 = arith.select %21, %22, %19 : tensor<?x8xi1>, tensor<?x8xf32>
    %24 = arith.divf %22, %23 {norm.normal} : tensor<?x8xf32>
    %25 = arith.mulf %24, %16 : tensor<?x8xf32>
    %26 = "norm.broadcast"(%25) {group_size = 128 : i64} : (tensor<?x8xf32>) -> tensor<?x1024xf32>
    %27 = arith.mulf %14, %26 : tensor<?x1024xf32>
    %28 = "norm.broadcast"(%23) : (tensor<?x8xf32>) -> tensor<?x8xf32, "column_major">
    %29 = arith.truncf %27 : tensor<?x1024xf32> to tensor<?x1024xf8E4M3FNUZ>
    return %29, %28, %3 : tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>
  }
  func.func @f(%arg0: tensor<?x1024xbf16>, %arg1: tensor<?x1024xbf16>, %arg2: tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>) {
    %0:3 = call @f_kernel(%arg0, %arg1, %arg2) : (tensor<?x1024xbf16>, tensor<?x1024xbf16>, tensor<1024xbf16>) -> (tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>)
    return %0#0, %0#1, %0#2 : tensor<?x1024xf8E4M3FNUZ>, tensor<?x8xf32, "column_major">, tensor<?x1024xbf16>
  }
}
