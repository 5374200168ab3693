// The four kernels of linear layers in a decoder layer, at the sizes of Qwen3-0.6B.

!hidden = tensor<?x1024xbf16>
!heads = tensor<?x2048xbf16>
!inner = tensor<?x3072xbf16>

func.func @qkv(%x: !hidden, %gain: tensor<1024xbf16>, %wq: tensor<2048x1024xbf16>, %wk: tensor<1024x1024xbf16>,
               %wv: tensor<1024x1024xbf16>) -> (!heads, !hidden, !hidden) {
  %y = "norm.rmsnorm"(%x, %gain) {eps = 1.0e-6 : f32, round_before_weight = bf16} : (!hidden, tensor<1024xbf16>) -> !hidden
  %q = "norm.linear"(%y, %wq) : (!hidden, tensor<2048x1024xbf16>) -> !heads
  %k = "norm.linear"(%y, %wk) : (!hidden, tensor<1024x1024xbf16>) -> !hidden
  %v = "norm.linear"(%y, %wv) : (!hidden, tensor<1024x1024xbf16>) -> !hidden
  return %q, %k, %v : !heads, !hidden, !hidden
}

func.func @project(%attended: !heads, %weight: tensor<1024x2048xbf16>, %residual: !hidden) -> !hidden {
  %y = "norm.linear"(%attended, %weight) : (!heads, tensor<1024x2048xbf16>) -> !hidden
  %sum = "norm.fused_add"(%y, %residual) : (!hidden, !hidden) -> !hidden
  return %sum : !hidden
}

func.func @mlp(%x: !hidden, %gain: tensor<1024xbf16>, %wg: tensor<3072x1024xbf16>, %wu: tensor<3072x1024xbf16>,
               %wd: tensor<1024x3072xbf16>) -> !hidden {
  %y = "norm.rmsnorm"(%x, %gain) {eps = 1.0e-6 : f32, round_before_weight = bf16} : (!hidden, tensor<1024xbf16>) -> !hidden
  %gate = "norm.linear"(%y, %wg) : (!hidden, tensor<3072x1024xbf16>) -> !inner
  %up = "norm.linear"(%y, %wu) : (!hidden, tensor<3072x1024xbf16>) -> !inner
  %one = arith.constant 1.0 : f32
  %ones = "norm.broadcast"(%one) : (f32) -> tensor<?x3072xf32>
  %wide = arith.extf %gate : !inner to tensor<?x3072xf32>
  %negated = arith.negf %wide : tensor<?x3072xf32>
  %power = math.exp %negated : tensor<?x3072xf32>
  %divisor = arith.addf %power, %ones : tensor<?x3072xf32>
  %silu = arith.divf %wide, %divisor : tensor<?x3072xf32>
  %rounded = arith.truncf %silu : tensor<?x3072xf32> to !inner
  %gated = arith.mulf %rounded, %up : !inner
  %down = "norm.linear"(%gated, %wd) : (!inner, tensor<1024x3072xbf16>) -> !hidden
  %sum = "norm.fused_add"(%down, %x) : (!hidden, !hidden) -> !hidden
  return %sum : !hidden
}
