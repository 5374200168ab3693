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
  // expected-error @+1 {{scale must be a ranked tensor of f32 or f8E8M0FNU}}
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

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{a row of 64 does not divide into groups for the scale tensor<?x3xf32>}}
  %r:2 = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x3xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{groups of 48 in a row of 64 take 2 scales}}
  %r:2 = "norm.quant"(%x) {group_size = 48} : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{groups of 16 in a row of 64 take 4 scales, but scale is tensor<?x2xf32>}}
  %r:2 = "norm.quant"(%x) {group_size = 16} : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x2xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{scale must have x's leading axes}}
  %r:2 = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<2xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x?xf16>) {
  // expected-error @+1 {{a dynamic row takes one scale, or 'group_size'}}
  %r:2 = "norm.quant"(%x) : (tensor<?x?xf16>) -> (tensor<?x?xi8>, tensor<?x?xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{MX takes a scale for every 32 columns}}
  %r:2 = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xf4E2M1FN>, tensor<?x4xf8E8M0FNU>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{has 'scale_rule', which does not apply to a scale of f32}}
  %r:2 = "norm.quant"(%x) {scale_rule = "floor"} : (tensor<?x64xf16>) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{has 'rounding', which is for integers}}
  %r:2 = "norm.quant"(%x) {rounding = "toward_zero"} : (tensor<?x64xf16>) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{'qmax' must be a number from 1 to 6, but is 7}}
  %r:2 = "norm.quant"(%x) {qmax = 7} : (tensor<?x64xf16>) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{'amax_min' 2 is above 'amax_max' 1}}
  %r:2 = "norm.quant"(%x) {amax_min = 2.0 : f32, amax_max = 1.0 : f32} : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x1xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{unknown layout 'colum_major'; did you mean 'column_major'?}}
  %r:2 = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x2xf32, "colum_major">)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{a shuffled scale needs two axes}}
  %r:2 = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x1xf32, "shuffled">)
  return
}

// -----

func.func @f(%x: tensor<?x3xf16>, %a: tensor<f32>) {
  // expected-error @+1 {{the row length must be even, but is 3}}
  %r = "norm.quant_static"(%x, %a) : (tensor<?x3xf16>, tensor<f32>) -> tensor<?x3xf4E2M1FN>
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>, %a: tensor<?x128xf32>, %b: tensor<?x1xi64>) {
  // expected-error @+1 {{cannot turn 128 columns, in pairs, of a row of 64}}
  %r = "norm.rope"(%x, %a, %b) : (tensor<?x64xf16>, tensor<?x128xf32>, tensor<?x1xi64>) -> tensor<?x64xf16>
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>, %a: tensor<?x64xf32>, %b: tensor<?xi64>) {
  // expected-error @+1 {{positions must broadcast to ?x1, but is tensor<?xi64>}}
  %r = "norm.rope"(%x, %a, %b) : (tensor<?x64xf16>, tensor<?x64xf32>, tensor<?xi64>) -> tensor<?x64xf16>
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>, %a: tensor<?x64xf32>, %b: tensor<?x1xi64>) {
  // expected-error @+1 {{unknown style 'neox'}}
  %r = "norm.rope"(%x, %a, %b) {style = "neox"} : (tensor<?x64xf16>, tensor<?x64xf32>, tensor<?x1xi64>) -> tensor<?x64xf16>
  return
}

// -----

func.func @f(%x: tensor<?x?xf16>) {
  // expected-error @+1 {{x must have a static row length}}
  %r = "norm.rotate"(%x) : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{'columns' must stay from 0 to 63}}
  %r = "norm.gather"(%x) {columns = affine_map<(c) -> (c + 1)>} : (tensor<?x64xf16>) -> tensor<?x64xf16>
  return
}

// -----

!t = tensor<?x64xf16>
func.func @f(%x: !t, %rstd: tensor<?x1xf32>) {
  // expected-error @+1 {{has a dweight but no weight}}
  %r:2 = "norm.rmsnorm_backward"(%x, %x, %rstd) : (!t, !t, tensor<?x1xf32>) -> (!t, tensor<64xf16>)
  return
}

// -----

!t = tensor<?x64xf16>
func.func @f(%x: !t, %mean: tensor<?x1xf32>, %rstd: tensor<?x1xf16>) {
  // expected-error @+1 {{rstd must}}
  %r = "norm.layernorm_backward"(%x, %x, %mean, %rstd) : (!t, !t, tensor<?x1xf32>, tensor<?x1xf16>) -> !t
  return
}

// -----

!t = tensor<?x64xf16>
func.func @f(%x: !t, %rstd: tensor<?x1xf32>, %w: tensor<64xf16>) {
  // expected-error @+1 {{dweight and dbias must have one type}}
  %r:3 = "norm.rmsnorm_backward"(%x, %x, %rstd, %w)
      : (!t, !t, tensor<?x1xf32>, tensor<64xf16>) -> (!t, tensor<64xf16>, tensor<64xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf32>) {
  // expected-error @+1 {{cannot sum the rows of}}
  %r = "norm.sum_rows"(%x) : (tensor<?x64xf32>) -> tensor<32xf32>
  return
}

// -----

func.func @f(%x: tensor<64x?xf32>) {
  // expected-error @+1 {{"partial_sums"}}
  %r = "norm.reduce"(%x) {kind = "sum"} : (tensor<64x?xf32>) -> tensor<64xf32>
  return
}

// -----

func.func @bound(%x: tensor<4x64xf32>, %bound: tensor<4x1xf32>) {
  // expected-error @+1 {{amax_max must hold one value}}
  %q, %scale = "norm.quant_bounded"(%x, %bound) : (tensor<4x64xf32>, tensor<4x1xf32>) -> (tensor<4x64xi8>, tensor<4x1xf32>)
  return
}

// -----

func.func @amax_of_uneven_groups(%x: tensor<?x64xf32>) {
  // expected-error @+1 {{the rows of tensor<?x64xf32> do not divide into groups of a static size}}
  %amax = "norm.amax"(%x) : (tensor<?x64xf32>) -> tensor<?x3xf32>
  return
}

// -----

func.func @global_scale_without_fp8_scales(%x: tensor<?x64xf32>, %global: tensor<1xf32>) {
  // expected-error @+1 {{scale must}}
  %r:2 = "norm.quant_global"(%x, %global)
      : (tensor<?x64xf32>, tensor<1xf32>) -> (tensor<?x64xi8>, tensor<?x4xf32>)
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{reads up to column 64}}
  %r = "norm.slice"(%x) {start = 2, step = 2} : (tensor<?x64xf16>) -> tensor<?x32xf16>
  return
}

// -----

func.func @f(%x: tensor<?x64xf16>) {
  // expected-error @+1 {{y must be a ranked tensor of f16}}
  %r = "norm.rows"(%x) : (tensor<?x64xf16>) -> tensor<?x64xf32>
  return
}

// -----

func.func @f(%x: tensor<?x?xf16>) {
  // expected-error @+1 {{x must have a static row length}}
  %r = "norm.l2norm"(%x) : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return
}

// -----

func.func @f(%x: tensor<8xf32>, %c: tensor<4xf32>) {
  // expected-error @+1 {{'cos_columns' must stay from 0 to 3}}
  %r = "norm.turn"(%x, %c, %c) : (tensor<8xf32>, tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>) {
  // expected-error @+1 {{cannot turn 4 columns, in pairs, from column 6}}
  %r = "norm.turn"(%x, %x, %x) {start = 6, width = 4} : (tensor<8xf32>, tensor<8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<8xf32>, %c: tensor<2x8xf32>) {
  // expected-error @+1 {{the leading axes of cos must broadcast}}
  %r = "norm.turn"(%x, %c, %x) : (tensor<8xf32>, tensor<2x8xf32>, tensor<8xf32>) -> tensor<8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x2x8xf32>, %cache: tensor<?x3x8xf32>, %slots: tensor<?x1x1xi64>) {
  // expected-error @+1 {{must have the sizes of tensor<?x2x8xf32> on each leading axis but 0}}
  %r = "norm.store"(%x, %cache, %slots) : (tensor<?x2x8xf32>, tensor<?x3x8xf32>, tensor<?x1x1xi64>) -> tensor<?x3x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %cache: tensor<?x3x4xf32>, %slots: tensor<?x1xi64>) {
  // expected-error @+1 {{the last axis or the last two of tensor<?x3x4xf32> must hold a row}}
  %r = "norm.store"(%x, %cache, %slots) : (tensor<?x8xf32>, tensor<?x3x4xf32>, tensor<?x1xi64>) -> tensor<?x3x4xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %slots: tensor<?x1xi64>) {
  // expected-error @+1 {{'axis' must be a leading axis}}
  %r = "norm.store"(%x, %x, %slots) {axis = 1} : (tensor<?x8xf32>, tensor<?x8xf32>, tensor<?x1xi64>) -> tensor<?x8xf32>
  return
}

// -----

func.func @f(%x: tensor<?x8xf32>, %slots: tensor<?xi64>) {
  // expected-error @+1 {{slots must broadcast to ?x1}}
  %r = "norm.store"(%x, %x, %slots) : (tensor<?x8xf32>, tensor<?x8xf32>, tensor<?xi64>) -> tensor<?x8xf32>
  return
}

// -----

func.func @dynamic_group(%x: tensor<2x?x2x8xf32>) {
  // expected-error @+1 {{x must have 4 or more axes, the last 3 static and not empty}}
  %y = "norm.groupnorm"(%x) {eps = 1.0 : f32} : (tensor<2x?x2x8xf32>) -> tensor<2x?x2x8xf32>
  return
}

// -----

func.func @uneven_channels(%x: tensor<2x1x1x8xf32>, %w: tensor<3xf32>) {
  // expected-error @+1 {{weight must have a last axis that divides x's}}
  %y = "norm.groupnorm"(%x, %w) {eps = 1.0 : f32} : (tensor<2x1x1x8xf32>, tensor<3xf32>) -> tensor<2x1x1x8xf32>
  return
}
