// RUN: norm-opt %s --split-input-file --verify-diagnostics | norm-opt --split-input-file | FileCheck %s

!q = tensor<?x?x8x64xbf16>
!cache = tensor<?x16x2x64xf8E4M3FN>
!m = !norm.modifier

// CHECK-LABEL: @every_modifier_of_a_paged_cache
// CHECK: "norm.attention"({{.*}}) {causal, scale = 2.500000e-01 : f32, softcap = 3.000000e+01 : f32, window = 128 : i64}
// CHECK-SAME: !norm.modifier) -> (tensor<?x?x8x64xbf16>, tensor<?x?x8xf32>)
func.func @every_modifier_of_a_paged_cache(%q: !q, %k: !cache, %table: tensor<?x?xi32>, %n: tensor<?xi64>,
    %sinks: tensor<8xf32>, %scale: tensor<f32>, %mask: tensor<?x1x?x?xi1>) -> (!q, tensor<?x?x8xf32>) {
  %0 = "norm.pages"(%table) : (tensor<?x?xi32>) -> !m
  %1 = "norm.lengths"(%n) : (tensor<?xi64>) -> !m
  %2 = "norm.sinks"(%sinks) : (tensor<8xf32>) -> !m
  %3 = "norm.scales"(%scale, %scale) : (tensor<f32>, tensor<f32>) -> !m
  %4 = "norm.mask"(%mask) : (tensor<?x1x?x?xi1>) -> !m
  %out, %lse = "norm.attention"(%q, %k, %k, %0, %1, %2, %3, %4)
      {causal, scale = 0.25 : f32, softcap = 30.0 : f32, window = 128}
      : (!q, !cache, !cache, !m, !m, !m, !m, !m) -> (!q, tensor<?x?x8xf32>)
  return %out, %lse : !q, tensor<?x?x8xf32>
}

// -----

func.func @f(%q: tensor<1x1x4x32xf32>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>) {
  // expected-error @+1 {{q must be a ranked tensor of f16 or bf16}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x32xf32>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>) -> tensor<1x1x4x32xf32>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xbf16>) {
  // expected-error @+1 {{v must be a ranked tensor of f16}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xbf16>) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>) {
  // expected-error @+1 {{q must have 4 axes, but has shape 1x4x32}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>) -> tensor<1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x40xf16>, %k: tensor<1x9x2x40xf16>, %v: tensor<1x9x2x40xf16>) {
  // expected-error @+1 {{the head size must be a multiple of 16 up to 256, but is 40}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x40xf16>, tensor<1x9x2x40xf16>, tensor<1x9x2x40xf16>) -> tensor<1x1x4x40xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x3x32xf16>, %v: tensor<1x9x3x32xf16>) {
  // expected-error @+1 {{q's 4 heads must be a positive multiple of k's 3}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x32xf16>, tensor<1x9x3x32xf16>, tensor<1x9x3x32xf16>) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x8x2x32xf16>) {
  // expected-error @+1 {{v must have shape 1x9x2x32, but has shape 1x8x2x32}}
  %r = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x8x2x32xf16>) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>) {
  // expected-error @+1 {{has both 'causal' and 'ahead'}}
  %r = "norm.attention"(%q, %k, %v) {causal, ahead = 1} : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>) {
  // expected-error @+1 {{'window' must be}}
  %r = "norm.attention"(%q, %k, %v) {window = 0} : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>, %a0: tensor<1x2x1x9xi1>) {
  %m0 = "norm.mask"(%a0) : (tensor<1x2x1x9xi1>) -> !norm.modifier
  // expected-error @+1 {{mask must broadcast to 1x4x1x9, but has shape 1x2x1x9}}
  %r = "norm.attention"(%q, %k, %v, %m0) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>, !norm.modifier) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>, %a0: tensor<1xi32>, %a1: tensor<1xi32>) {
  %m0 = "norm.lengths"(%a0) : (tensor<1xi32>) -> !norm.modifier
  %m1 = "norm.lengths"(%a1) : (tensor<1xi32>) -> !norm.modifier
  // expected-error @+1 {{has two of 'norm.lengths'}}
  %r = "norm.attention"(%q, %k, %v, %m0, %m1) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>, !norm.modifier, !norm.modifier) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>, %a0: tensor<1x2xi32>, %a1: tensor<2xi32>) {
  %m0 = "norm.pages"(%a0) : (tensor<1x2xi32>) -> !norm.modifier
  %m1 = "norm.key_starts"(%a1) : (tensor<2xi32>) -> !norm.modifier
  // expected-error @+1 {{pages cannot be combined with key_starts}}
  %r = "norm.attention"(%q, %k, %v, %m0, %m1) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>, !norm.modifier, !norm.modifier) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<4x?x2x32xf16>, %v: tensor<4x?x2x32xf16>, %a0: tensor<1x2xi32>) {
  %m0 = "norm.pages"(%a0) : (tensor<1x2xi32>) -> !norm.modifier
  // expected-error @+1 {{a page must have a static size}}
  %r = "norm.attention"(%q, %k, %v, %m0) : (tensor<1x1x4x32xf16>, tensor<4x?x2x32xf16>, tensor<4x?x2x32xf16>, !norm.modifier) -> tensor<1x1x4x32xf16>
  return
}

// -----

func.func @f(%q: tensor<1x1x4x32xf16>, %k: tensor<1x9x2x32xf16>, %v: tensor<1x9x2x32xf16>) {
  // expected-error @+1 {{lse must}}
  %r:2 = "norm.attention"(%q, %k, %v) : (tensor<1x1x4x32xf16>, tensor<1x9x2x32xf16>, tensor<1x9x2x32xf16>) -> (tensor<1x1x4x32xf16>, tensor<1x4xf32>)
  return
}
