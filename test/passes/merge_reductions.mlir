// RUN: norm-opt %s --norm-fuse --norm-decompose --norm-merge-reductions | FileCheck %s
// RUN: %fails norm-opt %s --norm-fuse --norm-merge-reductions 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: {{.*}} run --norm-decompose first

!t = tensor<?x64xf32>
!w = tensor<64xf32>
!q = tensor<?x64xi8>
!s = tensor<?x1xf32>

// CHECK-LABEL: @amax_beside_squares_kernel
// CHECK: %[[RSTD:.*]] = math.rsqrt
// CHECK: %[[XW:.*]] = arith.mulf %arg0,
// CHECK: %[[XWS:.*]] = arith.mulf %[[XW]],
// CHECK: %[[AMAX:.*]] = "norm.reduce"(%[[XWS]]) {kind = "amax"}
// CHECK: arith.mulf %[[AMAX]], %[[RSTD]]
// CHECK: %[[INVERSE:.*]] = arith.divf
// CHECK: %[[FACTOR:.*]] = arith.mulf %[[INVERSE]], %[[RSTD]]
// CHECK: %[[WIDE:.*]] = "norm.broadcast"(%[[FACTOR]])
// CHECK: arith.mulf %[[XWS]], %[[WIDE]]
func.func @amax_beside_squares(%x: !t, %w: !w, %s: !w) -> (!q, !s) {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0 : f32} : (!t, !w) -> !t
  %q, %scale = "norm.quant"(%y, %s) : (!t, !w) -> (!q, !s)
  return %q, %scale : !q, !s
}

// CHECK-LABEL: @variance_beside_mean_kernel
// CHECK: %[[MEAN:.*]] = "norm.reduce"(%[[X:.*]]) {kind = "mean"}
// CHECK: "norm.reduce"(%[[X]], %[[MEAN]]) {kind = "variance"}
// CHECK-NOT: norm.reduce
func.func @variance_beside_mean(%x: tensor<?x64xbf16>) -> !t {
  %y = "norm.layernorm"(%x) {eps = 1.0 : f32} : (tensor<?x64xbf16>) -> !t
  return %y : !t
}

// In f32 the sum of a constant row may be rounded, so the centre is picked after a test of the row's bits.
// CHECK-LABEL: @variance_about_an_exact_mean_kernel
// CHECK: %[[MEAN:.*]] = "norm.reduce"(%arg0) {kind = "mean"}
// CHECK: %[[BITS:.*]] = "norm.reduce"(%arg0) {kind = "or"}
// CHECK: %[[CENTRE:.*]] = arith.select %{{.*}}, %[[BITS]], %[[MEAN]]
// CHECK: "norm.reduce"(%arg0, %[[CENTRE]]) {kind = "variance"}
func.func @variance_about_an_exact_mean(%x: !t) -> !t {
  %y = "norm.layernorm"(%x) {eps = 1.0 : f32} : (!t) -> !t
  return %y : !t
}

// CHECK-LABEL: @negative_bias_kernel
// CHECK: %[[Y:.*]] = math.fma
// CHECK: "norm.reduce"(%[[Y]]) {kind = "amax"}
func.func @negative_bias(%x: !t, %w: !w) -> (!q, !s) {
  %y = "norm.rmsnorm"(%x, %w, %w) {eps = 1.0 : f32} : (!t, !w, !w) -> !t
  %q, %scale = "norm.quant"(%y) : (!t) -> (!q, !s)
  return %q, %scale : !q, !s
}

// CHECK-LABEL: @negative_round_before_weight_kernel
// CHECK: %[[N:.*]] = arith.extf
// CHECK: %[[Y:.*]] = arith.mulf %[[N]],
// CHECK: "norm.reduce"(%[[Y]]) {kind = "amax"}
func.func @negative_round_before_weight(%x: !t, %w: !w) -> (!q, !s) {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0 : f32, round_before_weight = bf16} : (!t, !w) -> !t
  %q, %scale = "norm.quant"(%y) : (!t) -> (!q, !s)
  return %q, %scale : !q, !s
}

// CHECK-LABEL: @negative_rounded_y_kernel
// CHECK: %[[Y:.*]] = arith.extf
// CHECK: "norm.reduce"(%[[Y]]) {kind = "amax"}
func.func @negative_rounded_y(%x: !t, %w: !w) -> (!q, !s) {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0 : f32} : (!t, !w) -> tensor<?x64xbf16>
  %q, %scale = "norm.quant"(%y) : (tensor<?x64xbf16>) -> (!q, !s)
  return %q, %scale : !q, !s
}
