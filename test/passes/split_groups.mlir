// RUN: norm-opt %s --split-input-file --norm-fuse --norm-decompose --norm-split-sums | FileCheck %s

!x = tensor<?x32x4x2x8192xbf16>
!w = tensor<32x4x1x1xbf16>

// CHECK-LABEL: func.func private @long_kernel_moments
// CHECK: %[[MEAN:.*]] = "norm.reduce"{{.*}}kind = "mean"
// CHECK: %[[VARIANCE:.*]] = "norm.reduce"{{.*}}kind = "variance"
// CHECK-NOT: norm.pool
// CHECK: return %[[MEAN]], %[[VARIANCE]]

// CHECK-LABEL: func.func private @long_kernel_apply
// CHECK-NOT: norm.reduce
// CHECK: "norm.pool"(%[[MEANS:arg[0-9]+]], %[[VARIANCES:arg[0-9]+]]) {kind = "mean"}
// CHECK: "norm.pool"(%[[MEANS]], %[[VARIANCES]]) {kind = "variance"}
// CHECK-NOT: norm.reduce
// CHECK: return
func.func @long(%x: !x, %w: !w) -> !x {
  %y = "norm.groupnorm"(%x, %w) {eps = 1.0e-5 : f32} : (!x, !w) -> !x
  return %y : !x
}

// -----

!x = tensor<?x32x1x1x640xbf16>

// CHECK-LABEL: func.func private @negative_one_row_kernel(
// CHECK-NOT: norm.pool
// CHECK-NOT: _moments
func.func @negative_one_row(%x: !x) -> !x {
  %y = "norm.groupnorm"(%x) {eps = 1.0e-5 : f32} : (!x) -> !x
  return %y : !x
}
