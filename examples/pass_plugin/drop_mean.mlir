// RUN: norm-opt %s --load-pass-plugin %S/drop_mean.py --split-input-file --verify-diagnostics \
// RUN:   --pass-pipeline='builtin.module(func.func(norm-canonicalize, drop-mean{least-eps=0.25}), norm-fuse)' \
// RUN:   | FileCheck %s --implicit-check-not=layernorm

// The unused statistics go first, and the new op then joins the add in one kernel.
// CHECK-LABEL: func private @centred_kernel
// CHECK-SAME:    %[[W:[a-z0-9]+]]: tensor<64xf16>
// CHECK-NEXT:    %[[SUM:.*]] = "norm.fused_add"
// CHECK-NEXT:    "norm.rmsnorm"(%[[SUM]], %[[W]]) {eps = 2.500000e-01 : f32, weight_offset = 1.000000e+00 : f32}
// CHECK-SAME:      -> tensor<?x64xf32>
!x = tensor<?x64xf16>
func.func @centred(%x: !x, %r: !x, %w: tensor<64xf16>) -> tensor<?x64xf32> {
  %sum = "norm.fused_add"(%x, %r) : (!x, !x) -> !x
  %y:3 = "norm.layernorm"(%sum, %w) {eps = 1.0e-5 : f32, weight_offset = 1.0 : f32}
      : (!x, tensor<64xf16>) -> (tensor<?x64xf32>, tensor<?x1xf32>, tensor<?x1xf32>)
  return %y#0 : tensor<?x64xf32>
}

// -----

func.func @negative_mean_is_used(%x: tensor<?x64xf32>) -> tensor<?x1xf32> {
  // expected-error@+1 {{--drop-mean cannot replace a LayerNorm that returns its mean}}
  %y:3 = "norm.layernorm"(%x) {eps = 1.0e-5 : f32}
      : (tensor<?x64xf32>) -> (tensor<?x64xf32>, tensor<?x1xf32>, tensor<?x1xf32>)
  return %y#1 : tensor<?x1xf32>
}
