module {
  func.func private @linear_kernel(%arg0: tensor<?x1x256xbf16>, %arg1: tensor<256xbf16>, %arg2: tensor<256x256xbf16>) -> tensor<?x1x256xbf16> attributes {norm.kernel, norm.kind = "linear", norm.schedule = {alignment = 16 : i64, cache_hint = "stream_loads", dependent_launch = false, depth_waves = 4 : i64, panel_steps = 1 : i64, row_length = 256 : i64, target = "gfx942", tile_columns = 32 : i64, tile_rows = 16 : i64, warm_steps = 0 : i64, wave_depth = 64 : i64, waves_per_eu = 2 : i64}} {
    %0 = arith.extf %arg0 : tensor<?x1x256xbf16> to tensor<?x1x256xf32>
    %1 = arith.extf %arg1 : tensor<256xbf16> to tensor<256xf32>
    %2 = arith.mulf %0, %0 : tensor<?x1x256xf32>
    %3 = "norm.reduce"(%2) {kind = "mean"} : (tensor<?x1x256xf32>) -> tensor<?x1x1xf32>
    %cst = arith.constant 9.99999997E-7 : f32
    %4 = "norm.broadcast"(%cst) : (f32) -> tensor<?x1x1xf32>
    %5 = arith.addf %3, %4 : tensor<?x1x1xf32>
    %6 = math.rsqrt %5 {norm.normal} : tensor<?x1x1xf32>
    %7 = "norm.broadcast"(%6) : (tensor<?x1x1xf32>) -> tensor<?x1x256xf32>
    %8 = arith.mulf %0, %7 : tensor<?x1x256xf32>
    %9 = "norm.broadcast"(%1) : (tensor<256xf32>) -> tensor<?x1x256xf32>
    %10 = arith.mulf %8, %9 : tensor<?x1x256xf32>
    %11 = arith.truncf %10 : tensor<?x1x256xf32> to tensor<?x1x256xbf16>
    %12 = "norm.linear"(%11, %arg2) : (tensor<?x1x256xbf16>, tensor<256x256xbf16>) -> tensor<?x1x256xf32>
    %13 = arith.truncf %12 : tensor<?x1x256xf32> to tensor<?x1x256xbf16>
    %14 = arith.extf %13 : tensor<?x1x256xbf16> to tensor<?x1x256xf32>
    %15 = arith.addf %14, %0 : tensor<?x1x256xf32>
    %16 = arith.truncf %15 : tensor<?x1x256xf32> to tensor<?x1x256xbf16>
    return %16 : tensor<?x1x256xbf16>
  }
  func.func @linear(%arg0: tensor<?x1x256xbf16>, %arg1: tensor<256xbf16>, %arg2: tensor<256x256xbf16>) -> tensor<?x1x256xbf16> {
    %0 = call @linear_kernel(%arg0, %arg1, %arg2) : (tensor<?x1x256xbf16>, tensor<256xbf16>, tensor<256x256xbf16>) -> tensor<?x1x256xbf16>
    return %0 : tensor<?x1x256xbf16>
  }
  func.func private @attention_kernel_splits(%arg0: tensor<?x1x4x64xbf16>, %arg1: tensor<?x?x2x64xbf16>, %arg2: tensor<?x?x2x64xbf16>, %arg3: tensor<4xf32>) -> (tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>) attributes {norm.kernel, norm.kind = "attention", norm.schedule = {alignment = 16 : i64, cache_hint = "stream_loads", column_waves = 1 : i64, dependent_launch = false, key_waves = 4 : i64, reloads_queries = false, row_length = 64 : i64, row_waves = 1 : i64, split_keys = 512 : i64, stages = 0 : i64, target = "gfx942", tile_rows = 2 : i64, wave_keys = 32 : i64, waves_per_eu = 2 : i64, workgroups_per_unit = 2 : i64}} {
    %0 = "norm.sinks"(%arg3) : (tensor<4xf32>) -> !norm.modifier
    %1:2 = "norm.split_attention"(%arg0, %arg1, %arg2, %0) {causal, softcap = 3.000000e+01 : f32} : (tensor<?x1x4x64xbf16>, tensor<?x?x2x64xbf16>, tensor<?x?x2x64xbf16>, !norm.modifier) -> (tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>)
    return %1#0, %1#1 : tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>
  }
  func.func private @attention_kernel_merge(%arg0: tensor<?x1x4x68x?xf32, "partial_sums">, %arg1: tensor<?x1x4x64xbf16>) -> tensor<?x1x4x64xbf16> attributes {norm.kernel, norm.kind = "merge", norm.schedule = {alignment = 16 : i64, chunks = 16 : i64, dependent_launch = false, row_length = 64 : i64, target = "gfx942", vector_width = 4 : i64, waves_per_eu = 0 : i64}} {
    %0 = "norm.merge"(%arg0, %arg1) : (tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>) -> tensor<?x1x4x64xbf16>
    return %0 : tensor<?x1x4x64xbf16>
  }
  func.func private @attention_kernel(%arg0: tensor<?x1x4x64xbf16>, %arg1: tensor<?x?x2x64xbf16>, %arg2: tensor<?x?x2x64xbf16>, %arg3: tensor<4xf32>) -> tensor<?x1x4x64xbf16> {
    %0:2 = call @attention_kernel_splits(%arg0, %arg1, %arg2, %arg3) : (tensor<?x1x4x64xbf16>, tensor<?x?x2x64xbf16>, tensor<?x?x2x64xbf16>, tensor<4xf32>) -> (tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>)
    %1 = call @attention_kernel_merge(%0#0, %0#1) : (tensor<?x1x4x68x?xf32, "partial_sums">, tensor<?x1x4x64xbf16>) -> tensor<?x1x4x64xbf16>
    return %1 : tensor<?x1x4x64xbf16>
  }
  func.func @attention(%arg0: tensor<?x1x4x64xbf16>, %arg1: tensor<?x?x2x64xbf16>, %arg2: tensor<?x?x2x64xbf16>, %arg3: tensor<4xf32>) -> tensor<?x1x4x64xbf16> {
    %0 = call @attention_kernel(%arg0, %arg1, %arg2, %arg3) : (tensor<?x1x4x64xbf16>, tensor<?x?x2x64xbf16>, tensor<?x?x2x64xbf16>, tensor<4xf32>) -> tensor<?x1x4x64xbf16>
    return %0 : tensor<?x1x4x64xbf16>
  }
  func.func private @l2norm_kernel(%arg0: tensor<?x1x256xbf16>, %arg1: f32) -> tensor<?x1x256xbf16> attributes {norm.kernel, norm.schedule = {alignment = 16 : i64, backwards = false, cache_hint = "stream_residual", chunks = 2 : i64, dependent_launch = false, length_multiple = 1 : i64, lookahead = false, max_length = 0 : i64, min_length = 1 : i64, passes = 1 : i64, prefetch = 0 : i64, resident = true, row_length = 256 : i64, rows_per_block = 16 : i64, target = "gfx942", threads_per_row = 16 : i64, vector_width = 8 : i64, warm_rows = 0 : i64, waves_per_eu = 0 : i64, wide_sums = false}} {
    %0 = "norm.broadcast"(%arg1) : (f32) -> tensor<?x1x256xf32>
    %1 = arith.extf %arg0 : tensor<?x1x256xbf16> to tensor<?x1x256xf32>
    %2 = arith.mulf %1, %1 : tensor<?x1x256xf32>
    %3 = "norm.reduce"(%2) {kind = "mean"} : (tensor<?x1x256xf32>) -> tensor<?x1x1xf32>
    %cst = arith.constant 2.560000e+02 : f32
    %4 = "norm.broadcast"(%cst) : (f32) -> tensor<?x1x1xf32>
    %5 = arith.mulf %3, %4 : tensor<?x1x1xf32>
    %cst_0 = arith.constant 0.000000e+00 : f32
    %6 = "norm.broadcast"(%cst_0) : (f32) -> tensor<?x1x1xf32>
    %7 = arith.addf %5, %6 : tensor<?x1x1xf32>
    %8 = math.rsqrt %7 {norm.normal} : tensor<?x1x1xf32>
    %cst_1 = arith.constant 9.99999995E+11 : f32
    %9 = "norm.broadcast"(%cst_1) : (f32) -> tensor<?x1x1xf32>
    %10 = arith.minimumf %8, %9 : tensor<?x1x1xf32>
    %11 = "norm.broadcast"(%10) : (tensor<?x1x1xf32>) -> tensor<?x1x256xf32>
    %12 = arith.mulf %1, %11 : tensor<?x1x256xf32>
    %13 = arith.mulf %12, %0 : tensor<?x1x256xf32>
    %14 = arith.truncf %13 : tensor<?x1x256xf32> to tensor<?x1x256xbf16>
    return %14 : tensor<?x1x256xbf16>
  }
  func.func @l2norm(%arg0: tensor<?x1x256xbf16>, %arg1: f32) -> tensor<?x1x256xbf16> {
    %0 = call @l2norm_kernel(%arg0, %arg1) : (tensor<?x1x256xbf16>, f32) -> tensor<?x1x256xbf16>
    return %0 : tensor<?x1x256xbf16>
  }
}
