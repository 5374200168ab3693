// RUN: norm-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{needs the attribute 'eps'}}
  %r = "norm.rmsnorm"(%x) : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{'eps' must be an f32, such as 1.0e-6 : f32}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0e-6} : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{'eps' must be finite and at least 0, but is -1}}
  %r = "norm.rmsnorm"(%x) {eps = -1.0 : f32} : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<8xf16>) {
  // expected-error @+1 {{unknown attribute 'weight_ofset'; did you mean 'weight_offset'?}}
  %r = "norm.rmsnorm"(%x, %a) {eps = 1.0 : f32, weight_ofset = 1.0 : f32} : (tensor<?x8xf16>, tensor<8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{has 'weight_offset' but no weight}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32, weight_offset = 1.0 : f32} : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{'round_before_weight' must be the type f32 or f16 or bf16, but is i8}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32, round_before_weight = i8} : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf64>) {
  // expected-error @+1 {{x must be a ranked tensor of f32 or f16 or bf16, but is tensor<?x8xf64>}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8xf64>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<*xf16>) {
  // expected-error @+1 {{x must be a ranked tensor}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<*xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<4x0xf16>) {
  // expected-error @+1 {{x must have a last axis of at least one element}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<4x0xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<4xf16>) {
  // expected-error @+1 {{weight must have x's row length and broadcast to x's shape ?x8, but is tensor<4xf16>}}
  %r = "norm.rmsnorm"(%x, %a) {eps = 1.0 : f32} : (tensor<?x8xf16>, tensor<4xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<1xf16>) {
  // expected-error @+1 {{weight must have x's row length}}
  %r = "norm.rmsnorm"(%x, %a) {eps = 1.0 : f32} : (tensor<?x8xf16>, tensor<1xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<8xf16>, %b: tensor<8xf16>, %c: tensor<8xf16>) {
  // expected-error @+1 {{takes the operands (x) or (x, weight) or (x, weight, bias), but has 4}}
  %r = "norm.rmsnorm"(%x, %a, %b, %c) {eps = 1.0 : f32} : (tensor<?x8xf16>, tensor<8xf16>, tensor<8xf16>, tensor<8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{y must have shape ?x8, but is tensor<2x8xf16>}}
  %r = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8xf16>) -> tensor<2x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{rstd must have shape ?x1}}
  %r:2 = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8xf16>) -> (tensor<?x8xf16>, tensor<?xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<8xf16>, %b: tensor<8xf32>) {
  // expected-error @+1 {{weight and bias must have one type}}
  %r = "norm.layernorm"(%x, %a, %b) {eps = 1.0 : f32} : (tensor<?x8xf16>, tensor<8xf16>, tensor<8xf32>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{takes the results (y) or (y, mean, rstd), but has 2}}
  %r:2 = "norm.layernorm"(%x) {eps = 1.0 : f32} : (tensor<?x8xf16>) -> (tensor<?x8xf16>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<8xf16>) {
  // expected-error @+1 {{residual must have shape ?x8, but is tensor<8xf16>}}
  %r = "norm.fused_add"(%x, %a) : (tensor<?x8xf16>, tensor<8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<?x8xf16>) {
  // expected-error @+1 {{unknown attribute 'alpha'}}
  %r = "norm.fused_add"(%x, %a) {alpha = 2} : (tensor<?x8xf16>, tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{q must be a ranked tensor of i8}}
  %r:2 = "norm.quant"(%x) : (tensor<?x8xf16>) -> (tensor<?x8xi16>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{scale must be a ranked tensor of f32}}
  %r:2 = "norm.quant"(%x) : (tensor<?x8xf16>) -> (tensor<?x8xi8>, tensor<?x1xf16>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<4xf32>) {
  // expected-error @+1 {{smooth must have x's row length}}
  %r:2 = "norm.quant"(%x, %a) : (tensor<?x8xf16>, tensor<4xf32>) -> (tensor<?x8xi8>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{'qmax' must be a whole number from 1 to 127, but is 128}}
  %r:2 = "norm.quant"(%x) {qmax = 128} : (tensor<?x8xf16>) -> (tensor<?x8xi8>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{'scale_min' must be finite and at least}}
  %r:2 = "norm.quant"(%x) {scale_min = 0.0 : f32} : (tensor<?x8xf16>) -> (tensor<?x8xi8>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>, %a: tensor<2xf32>) {
  // expected-error @+1 {{scale must hold one value}}
  %r = "norm.quant_static"(%x, %a) : (tensor<?x8xf16>, tensor<2xf32>) -> tensor<?x8xi8>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @+1 {{unknown kind 'product'}}
  %r = "norm.reduce"(%x) {kind = "product"} : (tensor<?x8xf32>) -> tensor<?x1xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>) {
  // expected-error @+1 {{takes a centre if and only if}}
  %r = "norm.reduce"(%x) {kind = "variance"} : (tensor<?x8xf32>) -> tensor<?x1xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf16>) {
  // expected-error @+1 {{cannot broadcast tensor<8xf16> to tensor<?x8xf32>}}
  %r = "norm.broadcast"(%x) : (tensor<8xf16>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf16>) {
  // expected-error @+1 {{unknown op 'norm.rms_norm'; did you mean 'norm.rmsnorm'?}}
  %r = "norm.rms_norm"(%x) : (tensor<?x8xf16>) -> tensor<?x8xf16>
  return
}

// -----

func.func @f(%x: tensor<8xf16>) {
  // expected-error @+1 {{norm ops have only the generic syntax: write "norm.fused_add"(operands)}}
  %r = norm.fused_add %x, %x : tensor<8xf16>
  return
}
