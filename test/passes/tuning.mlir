// RUN: norm-opt %s --norm-fuse --norm-decompose --norm-schedule="tuning='%S/tuning.yaml'" | FileCheck %s
// RUN: norm-opt %s --norm-lower="target=sm_90 tuning='%S/tuning.yaml'" | FileCheck %s --check-prefix=LOWER

// The entry for this kernel and width pins the threads, and the chunks follow from them.
// CHECK-LABEL: @keyed_kernel(
// CHECK-SAME: chunks = 8 {{.*}} resident = true, {{.*}} threads_per_row = 64 {{.*}} waves_per_eu = 2
func.func @keyed(%x: tensor<?x4096xbf16>) -> tensor<?x4096xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (tensor<?x4096xbf16>) -> tensor<?x4096xbf16>
  return %y : tensor<?x4096xbf16>
}

// A static batch picks the entry for its rows.
// CHECK-LABEL: @few_rows_kernel(
// CHECK-SAME: chunks = 1 {{.*}} threads_per_row = 512
func.func @few_rows(%x: tensor<2x3x4096xbf16>) -> tensor<2x3x4096xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-5 : f32} : (tensor<2x3x4096xbf16>) -> tensor<2x3x4096xbf16>
  return %y : tensor<2x3x4096xbf16>
}

// Any other kernel, and any on another target, gets the block at the top of the file.
// CHECK-LABEL: @negative_other_type_kernel(
// CHECK-SAME: passes = 2 {{.*}} resident = false, {{.*}} threads_per_row = 192
// LOWER-COUNT-3: nvvm.maxntid = array<i32: 192
func.func @negative_other_type(%x: tensor<?x4096xf16>) -> tensor<?x4096xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (tensor<?x4096xf16>) -> tensor<?x4096xf16>
  return %y : tensor<?x4096xf16>
}
