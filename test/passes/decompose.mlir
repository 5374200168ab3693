// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-decompose | FileCheck %s --implicit-check-not=fastmath

!t = tensor<?x64xbf16>

// CHECK-LABEL: @llama
// CHECK: %[[X:.*]] = arith.extf %arg0
// CHECK: %[[W:.*]] = arith.extf %arg1
// CHECK: %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK: "norm.reduce"(%[[SQUARE]]) {kind = "mean"}
// CHECK: %[[RSTD:.*]] = math.rsqrt %{{.*}} {norm.normal}
// CHECK: %[[WIDE:.*]] = "norm.broadcast"(%[[RSTD]])
// CHECK: %[[N:.*]] = arith.mulf %[[X]], %[[WIDE]]
// CHECK: %[[ROUNDED:.*]] = arith.truncf %[[N]] {{.*}}xf16>
// CHECK: %[[BACK:.*]] = arith.extf %[[ROUNDED]]
// CHECK: arith.addf %[[W]], {{.*}} : tensor<64xf32>
// CHECK: %[[Y:.*]] = arith.mulf %[[BACK]],
// CHECK: %[[OUT:.*]] = arith.truncf %[[Y]] {{.*}}xbf16>
// CHECK: return %[[OUT]], %[[RSTD]]
func.func @llama(%x: !t, %w: tensor<64xbf16>) -> (!t, tensor<?x1xf32>) attributes {norm.kernel} {
  %y:2 = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32, round_before_weight = f16, weight_offset = 1.0 : f32}
      : (!t, tensor<64xbf16>) -> (!t, tensor<?x1xf32>)
  return %y#0, %y#1 : !t, tensor<?x1xf32>
}

// -----

!t = tensor<?x64xf32>

// CHECK-LABEL: @layernorm_centres_first
// CHECK: "norm.reduce"(%arg0) {kind = "mean"}
// CHECK: %[[CENTRED:.*]] = arith.subf %arg0,
// CHECK: arith.mulf %[[CENTRED]], %[[CENTRED]]
// CHECK: %[[Y:.*]] = math.fma
// CHECK-NEXT: return %[[Y]]
func.func @layernorm_centres_first(%x: !t, %w: tensor<64xf32>) -> !t attributes {norm.kernel} {
  %y = "norm.layernorm"(%x, %w, %w) {eps = 1.0e-5 : f32} : (!t, tensor<64xf32>, tensor<64xf32>) -> !t
  return %y : !t
}

// CHECK-LABEL: @quant
// CHECK: %[[V:.*]] = arith.mulf %arg0,
// CHECK: "norm.reduce"(%[[V]]) {kind = "amax"}
// CHECK: %[[SCALE:.*]] = arith.select
// CHECK: arith.divf %{{.*}}, %[[SCALE]]
// CHECK: %[[SCALED:.*]] = arith.mulf %[[V]],
// CHECK: math.roundeven %[[SCALED]]
// CHECK: %[[Q:.*]] = arith.fptosi
// CHECK: return %[[Q]], %[[SCALE]]
func.func @quant(%x: !t, %s: tensor<64xf32>) -> (tensor<?x64xi8>, tensor<?x1xf32>) attributes {norm.kernel} {
  %q:2 = "norm.quant"(%x, %s) : (!t, tensor<64xf32>) -> (tensor<?x64xi8>, tensor<?x1xf32>)
  return %q#0, %q#1 : tensor<?x64xi8>, tensor<?x1xf32>
}

// With no eps the mean square may be subnormal, which a fast rsqrt would flush.
// CHECK-LABEL: @negative_no_eps
// CHECK: math.rsqrt %{{[0-9]+}} :
func.func @negative_no_eps(%x: !t) -> !t attributes {norm.kernel} {
  %y = "norm.rmsnorm"(%x) {eps = 0.0 : f32} : (!t) -> !t
  return %y : !t
}

// -----

func.func @negative_not_fused(%x: tensor<8xf32>) -> tensor<8xf32> {
  // expected-error @+1 {{run --norm-fuse first}}
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<8xf32>) -> tensor<8xf32>
  return %y : tensor<8xf32>
}

// -----

// expected-error @+1 {{@negative_lowered is past --norm-to-vector}}
func.func private @negative_lowered(tensor<8xf32>) -> tensor<8xf32> attributes {norm.kernel}
