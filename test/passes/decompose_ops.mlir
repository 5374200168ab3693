// RUN: norm-opt %s --norm-decompose --mlir-print-local-scope | FileCheck %s

// The ops and formats that decompose.mlir does not have. Operands are f32 where a rounding is not the point.

!x = tensor<?x64xf32>
!row = tensor<?x1xf32>
!w = tensor<64xf32>

// CHECK-LABEL: @fused_add(
// CHECK:      %[[SUM:.*]] = arith.addf {{.*}} : tensor<?x64xf32>
// CHECK-NEXT: arith.truncf %[[SUM]] {{.*}} to tensor<?x64xbf16>
func.func @fused_add(%x: tensor<?x64xf16>, %r: !x) -> tensor<?x64xbf16> attributes {norm.kernel} {
  %sum = "norm.fused_add"(%x, %r) : (tensor<?x64xf16>, !x) -> tensor<?x64xbf16>
  return %sum : tensor<?x64xbf16>
}

// The floor bounds the reciprocal of the length.
// CHECK-LABEL: @l2norm(
// CHECK:      "norm.reduce"{{.*}} {kind = "mean"}
// CHECK:      arith.constant 6.400000e+01
// CHECK:      %[[INVERSE:.*]] = math.rsqrt
// CHECK-NEXT: arith.constant 4.000000e+00
// CHECK:      %[[BOUNDED:.*]] = arith.minimumf %[[INVERSE]],
// CHECK-NEXT: arith.constant 3.000000e+00
// CHECK:      arith.mulf %[[BOUNDED]],
func.func @l2norm(%x: !x) -> !x attributes {norm.kernel} {
  %y = "norm.l2norm"(%x) {floor = 0.25 : f32, gain = 3.0 : f32} : (!x) -> !x
  return %y : !x
}

// CHECK-LABEL: @groupnorm(
// CHECK: %[[VARIANCE:.*]] = "norm.reduce"(%arg0, %[[MEAN:.*]]) {kind = "variance"}
// CHECK: "norm.pool"(%[[MEAN]], %[[VARIANCE]]) {kind = "mean"}
// CHECK: "norm.pool"(%[[MEAN]], %[[VARIANCE]]) {kind = "variance"}
// CHECK: "norm.gather"(%arg1) {columns = affine_map<(d0) -> (d0 floordiv 16)>}
!groups = tensor<?x2x3x64xf32>
func.func @groupnorm(%x: !groups, %w: tensor<4xf32>) -> !groups attributes {norm.kernel} {
  %y = "norm.groupnorm"(%x, %w) {eps = 1.0 : f32} : (!groups, tensor<4xf32>) -> !groups
  return %y : !groups
}

// CHECK-LABEL: @negative_a_group_of_one_row(
// CHECK-NOT: norm.pool
!one_row = tensor<?x1x1x64xf32>
func.func @negative_a_group_of_one_row(%x: !one_row) -> !one_row attributes {norm.kernel} {
  %y = "norm.groupnorm"(%x) {eps = 1.0 : f32} : (!one_row) -> !one_row
  return %y : !one_row
}

// CHECK-LABEL: @rmsnorm_backward(
// CHECK:      %[[N:.*]] = arith.mulf %arg1,
// CHECK:      "norm.reduce"
// CHECK-NOT:  "norm.reduce"
// CHECK:      %[[TERMS:.*]] = arith.mulf %arg0, %[[N]]
// CHECK-NEXT: "norm.sum_rows"(%[[TERMS]])
// CHECK-NEXT: "norm.sum_rows"(%arg0)
func.func @rmsnorm_backward(%dy: !x, %x: !x, %rstd: !row, %w: !w) -> (!x, !w, !w) attributes {norm.kernel} {
  %d:3 = "norm.rmsnorm_backward"(%dy, %x, %rstd, %w) : (!x, !x, !row, !w) -> (!x, !w, !w)
  return %d#0, %d#1, %d#2 : !x, !w, !w
}

// CHECK-LABEL: @layernorm_backward(
// CHECK:     arith.subf %arg1,
// CHECK:     "norm.reduce"(%arg0) {kind = "mean"}
// CHECK:     arith.subf %arg0,
// CHECK-NOT: norm.sum_rows
func.func @layernorm_backward(%dy: !x, %x: !x, %mean: !row, %rstd: !row) -> !x attributes {norm.kernel} {
  %dx = "norm.layernorm_backward"(%dy, %x, %mean, %rstd) : (!x, !x, !row, !row) -> !x
  return %dx : !x
}

// CHECK-LABEL: @rope_half(
// CHECK:     %[[COS:.*]] = "norm.gather"(%arg1, %arg2) {columns = affine_map<(d0) -> (d0 mod 32)>}
// CHECK:     %[[SIN:.*]] = "norm.gather"(%arg1, %arg2) {columns = affine_map<(d0) -> (d0 mod 32 + 32)>}
// CHECK:     "norm.gather"(%arg0) {columns = affine_map<(d0) -> ((d0 + 32) mod 64)>}
// CHECK:     arith.xori
// CHECK:     %[[ALONG:.*]] = arith.mulf %arg0, %[[COS]]
// CHECK:     %[[Y:.*]] = math.fma %{{.*}}, %[[SIN]], %[[ALONG]]
// CHECK-NEXT: return %[[Y]]
func.func @rope_half(%x: !x, %table: !x, %at: tensor<?x1xi32>) -> !x attributes {norm.kernel} {
  %y = "norm.rope"(%x, %table, %at) : (!x, !x, tensor<?x1xi32>) -> !x
  return %y : !x
}

// Columns past the table's 16 pass unchanged.
// CHECK-LABEL: @rope_interleaved_in_part(
// CHECK: "norm.gather"(%arg1, %arg2) {columns = affine_map<(d0) -> ((d0 mod 16) floordiv 2)>}
// CHECK: "norm.gather"(%arg1, %arg2) {columns = affine_map<(d0) -> ((d0 mod 16) floordiv 2 + 8)>}
// CHECK: "norm.gather"(%arg0) {columns = affine_map<(d0) -> (d0 - (d0 mod 2) * 2 + 1)>}
// CHECK: %[[TURNED:.*]] = math.fma
// CHECK: arith.select %{{.*}}, %[[TURNED]], %arg0
func.func @rope_interleaved_in_part(%x: !x, %table: tensor<?x16xf32>, %at: tensor<?x1xi64>) -> !x
    attributes {norm.kernel} {
  %y = "norm.rope"(%x, %table, %at) {style = "interleaved"} : (!x, tensor<?x16xf32>, tensor<?x1xi64>) -> !x
  return %y : !x
}

// A sign is flipped in the bits, so that zeros and NaNs flip too.
// CHECK-LABEL: @rotate(
// CHECK:     "norm.gather"(%arg0) {columns = affine_map<(d0) -> ((d0 + 32) mod 64)>}
// CHECK:     "norm.column"
// CHECK:     arith.xori
// CHECK-NOT: {{mulf|subf}}
func.func @rotate(%x: !x) -> !x attributes {norm.kernel} {
  %y = "norm.rotate"(%x) : (!x) -> !x
  return %y : !x
}

// CHECK-LABEL: @turn(
// CHECK:     "norm.gather"(%arg0) {columns = affine_map<(d0) -> ((d0 mod 32) * 2)>}
// CHECK:     "norm.gather"(%arg0) {columns = affine_map<(d0) -> ((d0 mod 32) * 2 + 1)>}
// CHECK-NOT: arith.xori
// CHECK:     arith.truncf {{.*}}xbf16>
// CHECK:     "norm.gather"(%arg2) {columns = affine_map<(d0) -> (d0 floordiv 2)>}
// CHECK:     arith.truncf {{.*}}xbf16>
// CHECK:     arith.addf
func.func @turn(%x: !x, %cos: !w, %sin: tensor<32xf32>) -> !x attributes {norm.kernel} {
  %y = "norm.turn"(%x, %cos, %sin) {style = "deinterleaved", negate = "neither", round_products = bf16,
      sin_columns = affine_map<(c) -> (c floordiv 2)>} : (!x, !w, tensor<32xf32>) -> !x
  return %y : !x
}

// CHECK-LABEL: @slice_rows_and_store(
// CHECK-NEXT: %[[ODD:.*]] = "norm.gather"(%arg0) {columns = affine_map<(d0) -> (d0 * 2 + 1)>}
// CHECK-NEXT: "norm.store"(%[[ODD]], %arg1, %arg2)
func.func @slice_rows_and_store(%both: tensor<?x128xf32>, %cache: !x, %slots: tensor<?x1xi32>) -> !x
    attributes {norm.kernel} {
  %odd = "norm.slice"(%both) {start = 1, step = 2} : (tensor<?x128xf32>) -> !x
  %same = "norm.rows"(%odd) : (!x) -> !x
  %new = "norm.store"(%same, %cache, %slots) : (!x, !x, tensor<?x1xi32>) -> !x
  return %new : !x
}

// CHECK-LABEL: @amax(
// CHECK-NEXT: %[[AMAX:.*]] = "norm.reduce"(%arg0) {group_size = 16 : i64, kind = "amax"}
// CHECK-NEXT: arith.truncf %[[AMAX]]
func.func @amax(%x: !x) -> tensor<?x4xbf16> attributes {norm.kernel} {
  %amax = "norm.amax"(%x) : (!x) -> tensor<?x4xbf16>
  return %amax : tensor<?x4xbf16>
}

// Each format saturates at its own ends. Those with a code for NaN keep it, and the others need not.
// CHECK-LABEL: @static_formats(
// CHECK:      arith.constant -4.480000e+02
// CHECK:      arith.maximumf %arg0
// CHECK:      arith.truncf {{.*}} {norm.in_range} : {{.*}}xf8E4M3FN>
// CHECK-NEXT: arith.constant -2.400000e+02
// CHECK:      arith.truncf {{.*}}xf8E4M3FNUZ>
// CHECK-NEXT: arith.constant -5.734400e+04
// CHECK:      arith.truncf %[[CLAMPED:[0-9]+]] {{.*}}xf8E5M2>
// CHECK-NEXT: arith.truncf %[[CLAMPED]] {{.*}}xf8E5M2FNUZ>
// CHECK-NEXT: arith.constant -6.000000e+00
// CHECK:      arith.maxnumf %arg0
// CHECK:      arith.truncf {{.*}}xf4E2M1FN>
// CHECK-NEXT: arith.constant -1.280000e+02
// CHECK:      arith.constant 1.270000e+02
// CHECK:      math.roundeven
// CHECK-NEXT: arith.fptosi
func.func @static_formats(%x: !x) -> (tensor<?x64xf8E4M3FN>, tensor<?x64xf8E4M3FNUZ>, tensor<?x64xf8E5M2>,
    tensor<?x64xf8E5M2FNUZ>, tensor<?x64xf4E2M1FN>, tensor<?x64xi8>) attributes {norm.kernel} {
  %a = "norm.quant_static"(%x) : (!x) -> tensor<?x64xf8E4M3FN>
  %b = "norm.quant_static"(%x) : (!x) -> tensor<?x64xf8E4M3FNUZ>
  %c = "norm.quant_static"(%x) : (!x) -> tensor<?x64xf8E5M2>
  %d = "norm.quant_static"(%x) : (!x) -> tensor<?x64xf8E5M2FNUZ>
  %e = "norm.quant_static"(%x) : (!x) -> tensor<?x64xf4E2M1FN>
  %f = "norm.quant_static"(%x) : (!x) -> tensor<?x64xi8>
  return %a, %b, %c, %d, %e, %f : tensor<?x64xf8E4M3FN>, tensor<?x64xf8E4M3FNUZ>, tensor<?x64xf8E5M2>,
      tensor<?x64xf8E5M2FNUZ>, tensor<?x64xf4E2M1FN>, tensor<?x64xi8>
}

// Through a reciprocal, an exact multiple of the scale could be cut to one less.
// CHECK-LABEL: @negative_toward_zero_has_no_reciprocal(
// CHECK:     arith.divf %arg0,
// CHECK-NOT: roundeven
// CHECK:     arith.fptosi
func.func @negative_toward_zero_has_no_reciprocal(%x: !x, %scale: tensor<1xf32>) -> tensor<?x64xi8>
    attributes {norm.kernel} {
  %q = "norm.quant_static"(%x, %scale) {rounding = "toward_zero"} : (!x, tensor<1xf32>) -> tensor<?x64xi8>
  return %q : tensor<?x64xi8>
}

// A scale from the true amax keeps every element in range, so nothing is clamped.
// CHECK-LABEL: @fp8_groups(
// CHECK:      "norm.reduce"(%arg0) {group_size = 32 : i64, kind = "amax"}
// CHECK:      %[[SPREAD:.*]] = "norm.broadcast"(%{{.*}}) {group_size = 32 : i64}
// CHECK-NEXT: %[[SCALED:.*]] = arith.mulf %arg0, %[[SPREAD]]
// CHECK-NEXT: "norm.broadcast"{{.*}} -> tensor<?x2xf32, "column_major">
// CHECK-NEXT: arith.truncf %[[SCALED]] {norm.in_range}
!by_columns = tensor<?x2xf32, "column_major">
func.func @fp8_groups(%x: !x) -> (tensor<?x64xf8E4M3FN>, !by_columns) attributes {norm.kernel} {
  %q:2 = "norm.quant"(%x) : (!x) -> (tensor<?x64xf8E4M3FN>, !by_columns)
  return %q#0, %q#1 : tensor<?x64xf8E4M3FN>, !by_columns
}

// CHECK-LABEL: @bounded(
// CHECK:      %[[AMAX:.*]] = "norm.reduce"
// CHECK:      arith.minimumf %[[AMAX]],
// CHECK:      arith.constant -5.734400e+04
// CHECK:      %[[CLAMPED:.*]] = arith.minimumf
// CHECK-NEXT: arith.truncf %[[CLAMPED]]
func.func @bounded(%x: !x, %bound: tensor<1xf32>) -> (tensor<?x64xf8E5M2>, !row) attributes {norm.kernel} {
  %q:2 = "norm.quant_bounded"(%x, %bound) : (!x, tensor<1xf32>) -> (tensor<?x64xf8E5M2>, !row)
  return %q#0, %q#1 : tensor<?x64xf8E5M2>, !row
}

// The scale is amax's exponent, after a carry from a mantissa above that of 6. Nothing is divided.
// CHECK-LABEL: @mxfp4(
// CHECK:     "norm.reduce"(%arg0) {group_size = 32 : i64
// CHECK:     arith.constant 4194303 : i32
// CHECK-NOT: arith.divf
// CHECK:     arith.bitcast {{.*}} to tensor<?x2xf8E8M0FNU>
// CHECK:     arith.truncf {{.*}}xf4E2M1FN>
func.func @mxfp4(%x: !x) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>) attributes {norm.kernel} {
  %q:2 = "norm.quant"(%x) : (!x) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>)
  return %q#0, %q#1 : tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>
}

// The global scale multiplies amax, and is then divided by the rounded scale.
// CHECK-LABEL: @nvfp4(
// CHECK:      %[[AMAX:.*]] = "norm.reduce"(%arg0) {group_size = 16 : i64
// CHECK-NEXT: %[[GLOBAL:.*]] = "norm.broadcast"(%arg1)
// CHECK-NEXT: arith.mulf %[[AMAX]], %[[GLOBAL]]
// CHECK:      arith.divf %[[GLOBAL]],
// CHECK:      arith.bitcast {{.*}} to tensor<?x4xf8E4M3FN>
// CHECK:      arith.truncf {{.*}}xf4E2M1FN>
func.func @nvfp4(%x: !x, %global: tensor<1xf32>) -> (tensor<?x64xf4E2M1FN>, tensor<?x4xf8E4M3FN>)
    attributes {norm.kernel} {
  %q:2 = "norm.quant_global"(%x, %global) : (!x, tensor<1xf32>) -> (tensor<?x64xf4E2M1FN>, tensor<?x4xf8E4M3FN>)
  return %q#0, %q#1 : tensor<?x64xf4E2M1FN>, tensor<?x4xf8E4M3FN>
}
