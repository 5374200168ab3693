// RUN: norm-opt %s --norm-raise | FileCheck %s

// torch-mlir gives one op to each body, and test/importer covers that. These bodies have been fused since.

!rows = tensor<8x8xbf16>
!sums = tensor<8xf32>
!weight = tensor<8xf32>
#all = affine_map<(i, j) -> (i, j)>
#transposed = affine_map<(i, j) -> (j, i)>
#row = affine_map<(i, j) -> (i)>
#column = affine_map<(i, j) -> (j)>

// CHECK-LABEL: func @fused_bodies
//  CHECK-SAME:   (%[[X:[^:]+]]: {{[^%]+}}%[[W:[^:]+]]:
//  CHECK-NEXT:   %[[Y:.+]] = "norm.rmsnorm"(%[[X]], %[[W]]) {eps = 2.5{{0*}}e-01 : f32} :
//  CHECK-NEXT:   return %[[Y]]
func.func @fused_bodies(%x: !rows, %w: !weight) -> !rows {
  %start = arith.constant dense<0.0> : !sums
  %eighth = arith.constant 0.125 : f32
  %eps = arith.constant 0.25 : f32
  %sums = linalg.generic {indexing_maps = [#all, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !rows) outs(%start : !sums) {
  ^bb0(%element: bf16, %sum: f32):
    %wide = arith.extf %element : bf16 to f32
    %square = arith.mulf %wide, %wide : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !sums
  %empty = tensor.empty() : !rows
  %y = linalg.generic {indexing_maps = [#all, #row, #column, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums, %w : !rows, !sums, !weight) outs(%empty : !rows) {
  ^bb0(%element: bf16, %sum: f32, %weight: f32, %unused: bf16):
    %mean = arith.mulf %sum, %eighth : f32
    %shifted = arith.addf %mean, %eps : f32
    %rstd = math.rsqrt %shifted : f32
    %wide = arith.extf %element : bf16 to f32
    %normal = arith.mulf %wide, %rstd : f32
    %weighted = arith.mulf %normal, %weight : f32
    %rounded = arith.truncf %weighted : f32 to bf16
    linalg.yield %rounded : bf16
  } -> !rows
  return %y : !rows
}

// The accumulator's first value is part of the sum.
// CHECK-LABEL: func @negative_sum_starts_at_one
//   CHECK-NOT:   "norm.
//       CHECK:   return
func.func @negative_sum_starts_at_one(%x: !rows, %w: !weight) -> !rows {
  %start = arith.constant dense<1.0> : !sums
  %eighth = arith.constant 0.125 : f32
  %eps = arith.constant 0.25 : f32
  %sums = linalg.generic {indexing_maps = [#all, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !rows) outs(%start : !sums) {
  ^bb0(%element: bf16, %sum: f32):
    %wide = arith.extf %element : bf16 to f32
    %square = arith.mulf %wide, %wide : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !sums
  %empty = tensor.empty() : !rows
  %y = linalg.generic {indexing_maps = [#all, #row, #column, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums, %w : !rows, !sums, !weight) outs(%empty : !rows) {
  ^bb0(%element: bf16, %sum: f32, %weight: f32, %unused: bf16):
    %mean = arith.mulf %sum, %eighth : f32
    %shifted = arith.addf %mean, %eps : f32
    %rstd = math.rsqrt %shifted : f32
    %wide = arith.extf %element : bf16 to f32
    %normal = arith.mulf %wide, %rstd : f32
    %weighted = arith.mulf %normal, %weight : f32
    %rounded = arith.truncf %weighted : f32 to bf16
    linalg.yield %rounded : bf16
  } -> !rows
  return %y : !rows
}

// Each row's statistic meets a column of x.
// CHECK-LABEL: func @negative_transposed
//   CHECK-NOT:   "norm.
//       CHECK:   return
func.func @negative_transposed(%x: !rows, %w: !weight) -> !rows {
  %start = arith.constant dense<0.0> : !sums
  %eighth = arith.constant 0.125 : f32
  %eps = arith.constant 0.25 : f32
  %sums = linalg.generic {indexing_maps = [#all, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !rows) outs(%start : !sums) {
  ^bb0(%element: bf16, %sum: f32):
    %wide = arith.extf %element : bf16 to f32
    %square = arith.mulf %wide, %wide : f32
    %next = arith.addf %sum, %square : f32
    linalg.yield %next : f32
  } -> !sums
  %empty = tensor.empty() : !rows
  %y = linalg.generic {indexing_maps = [#transposed, #row, #column, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums, %w : !rows, !sums, !weight) outs(%empty : !rows) {
  ^bb0(%element: bf16, %sum: f32, %weight: f32, %unused: bf16):
    %mean = arith.mulf %sum, %eighth : f32
    %shifted = arith.addf %mean, %eps : f32
    %rstd = math.rsqrt %shifted : f32
    %wide = arith.extf %element : bf16 to f32
    %normal = arith.mulf %wide, %rstd : f32
    %weighted = arith.mulf %normal, %weight : f32
    %rounded = arith.truncf %weighted : f32 to bf16
    linalg.yield %rounded : bf16
  } -> !rows
  return %y : !rows
}
