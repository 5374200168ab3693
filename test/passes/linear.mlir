// RUN: norm-opt %s --split-input-file --norm-fuse=explain --verify-diagnostics | FileCheck %s

!x = tensor<1x4096xbf16>
!w = tensor<4096x4096xbf16>

// The add goes with the product before it, and the norm with those after it.
// CHECK: func private @[[FIRST:layer_kernel]](
// CHECK-NEXT: "norm.linear"
// CHECK-NEXT: "norm.fused_add"
// CHECK-NEXT: return
// CHECK: func private @[[SECOND:layer_kernel_1]](
// CHECK-NEXT: "norm.rmsnorm"
// CHECK-COUNT-2: "norm.linear"
// CHECK-NEXT: return
// CHECK: func @layer(
// CHECK-NEXT: call @[[FIRST]]
// CHECK-NEXT: call @[[SECOND]]
// CHECK-NEXT: return
func.func @layer(%x: !x, %residual: !x, %wo: !w, %wq: !w, %wk: !w) -> (!x, !x, !x) {
  %o = "norm.linear"(%x, %wo) : (!x, !w) -> !x
  %sum = "norm.fused_add"(%o, %residual) : (!x, !x) -> !x
  // expected-remark @below {{recomputed in each workgroup: for 1 row, 512 workgroups read 4.0 MiB more from the cache, and a launch is worth 24.0 MiB}}
  %y = "norm.rmsnorm"(%sum) {eps = 1.0e-6 : f32} : (!x) -> !x
  %q = "norm.linear"(%y, %wq) : (!x, !w) -> !x
  %k = "norm.linear"(%y, %wk) : (!x, !w) -> !x
  return %sum, %q, %k : !x, !x, !x
}

// -----

!x = tensor<16x4096xbf16>

// CHECK-LABEL: func @negative_many_rows(
// CHECK-COUNT-2: call @
func.func @negative_many_rows(%x: !x, %w: tensor<4096x4096xbf16>) -> !x {
  // expected-remark @below {{launched before the product: for 16 rows, 256 workgroups read 32.0 MiB more from the cache, and a launch is worth 1.5 MiB}}
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!x) -> !x
  %q = "norm.linear"(%y, %w) : (!x, tensor<4096x4096xbf16>) -> !x
  return %q : !x
}

// -----

!x = tensor<1x64xbf16>
!w = tensor<64x64xbf16>

// CHECK-LABEL: func @negative_groups(
// CHECK-COUNT-2: call @
func.func @negative_groups(%x: !x, %w: !w) -> (!x, tensor<1x2xf32>) {
  // expected-remark @below {{launched before the product: it has groups}}
  %q, %scales = "norm.quant"(%x) {group_size = 32} : (!x) -> (tensor<1x64xi8>, tensor<1x2xf32>)
  %y = "norm.linear"(%q, %w) : (tensor<1x64xi8>, !w) -> !x
  return %y, %scales : !x, tensor<1x2xf32>
}

// A norm needs a whole row, and another product does too.
// CHECK-LABEL: func @negative_whole_rows(
// CHECK-COUNT-3: call @
func.func @negative_whole_rows(%x: !x, %w: !w) -> !x {
  %first = "norm.linear"(%x, %w) : (!x, !w) -> !x
  %second = "norm.linear"(%first, %w) : (!x, !w) -> !x
  %y = "norm.rmsnorm"(%second) {eps = 1.0e-6 : f32} : (!x) -> !x
  return %y : !x
}

// A weight must lie in memory, even if it is computed beside x.
// CHECK-LABEL: func @negative_computed_weight(
// CHECK-COUNT-2: call @
func.func @negative_computed_weight(%x: !w) -> !w {
  // expected-remark @below {{launched before the product: that needs it first}}
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!w) -> !w
  %z = "norm.linear"(%y, %y) : (!w, !w) -> !w
  return %z : !w
}
