// RUN: norm-opt %s --norm-split-sums --norm-merge-reductions --norm-schedule=target=gfx942 | FileCheck %s

// The passes between --norm-decompose and --norm-to-vector, on row programs that are written as such.

!x = tensor<?x64xf32>
!row = tensor<?x1xf32>

// CHECK-LABEL: @centred_squares(
// CHECK-SAME:    norm.schedule = {{.*}}passes = 1 {{.*}}resident = true, row_length = 64
// CHECK-NEXT:  %[[MEAN:.*]] = "norm.reduce"(%arg0) {kind = "mean"}
// CHECK-NEXT:  "norm.reduce"(%arg0, %[[MEAN]]) {kind = "variance"}
func.func private @centred_squares(%x: !x) -> !row attributes {norm.kernel} {
  %mean = "norm.reduce"(%x) {kind = "mean"} : (!x) -> !row
  %wide = "norm.broadcast"(%mean) : (!row) -> !x
  %centred = arith.subf %x, %wide : !x
  %squares = arith.mulf %centred, %centred : !x
  %variance = "norm.reduce"(%squares) {kind = "mean"} : (!x) -> !row
  return %variance : !row
}

// CHECK-LABEL: @amax_before_the_root(
// CHECK:      %[[ROOT:.*]] = math.rsqrt
// CHECK-NEXT: %[[AMAX:.*]] = "norm.reduce"(%arg0) {kind = "amax"}
// CHECK-NEXT: arith.mulf %[[AMAX]], %[[ROOT]]
func.func private @amax_before_the_root(%x: !x) -> !row attributes {norm.kernel} {
  %mean = "norm.reduce"(%x) {kind = "mean"} : (!x) -> !row
  %root = math.rsqrt %mean : !row
  %wide = "norm.broadcast"(%root) : (!row) -> !x
  %y = arith.mulf %x, %wide : !x
  %amax = "norm.reduce"(%y) {kind = "amax"} : (!x) -> !row
  return %amax : !row
}

// A factor that may be negative cannot leave an amax.
// CHECK-LABEL: @negative_amax_of_another_product(
// CHECK:      %[[Y:.*]] = arith.mulf %arg0,
// CHECK-NEXT: "norm.reduce"(%[[Y]]) {kind = "amax"}
func.func private @negative_amax_of_another_product(%x: !x) -> !row attributes {norm.kernel} {
  %mean = "norm.reduce"(%x) {kind = "mean"} : (!x) -> !row
  %wide = "norm.broadcast"(%mean) : (!row) -> !x
  %y = arith.mulf %x, %wide : !x
  %amax = "norm.reduce"(%y) {kind = "amax"} : (!x) -> !row
  return %amax : !row
}

// CHECK-LABEL: @total_rows(
// CHECK-NEXT:    "norm.sum_rows"(%arg0) {{.*}} -> tensor<64x?xf32, "partial_sums">
// CHECK-LABEL: @total_sums(
// CHECK-NEXT:    "norm.reduce"(%arg0) {kind = "sum"}
// CHECK-LABEL: @total(
// CHECK-NEXT:    %[[PARTS:.*]] = call @total_rows(%arg0)
// CHECK-NEXT:    call @total_sums(%[[PARTS]])
func.func private @total(%x: !x) -> tensor<64xf32> attributes {norm.kernel} {
  %sum = "norm.sum_rows"(%x) : (!x) -> tensor<64xf32>
  return %sum : tensor<64xf32>
}
