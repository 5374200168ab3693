!x = tensor<?x1x256xbf16>
!q = tensor<?x1x4x64xbf16>
!kv = tensor<?x?x2x64xbf16>

func.func @linear(%x: !x, %gain: tensor<256xbf16>, %weight: tensor<256x256xbf16>) -> !x {
  %y = "norm.rmsnorm"(%x, %gain) {eps = 1.0e-6 : f32} : (!x, tensor<256xbf16>) -> !x
  %z = "norm.linear"(%y, %weight) : (!x, tensor<256x256xbf16>) -> !x
  %sum = "norm.fused_add"(%z, %x) : (!x, !x) -> !x
  return %sum : !x
}

func.func @attention(%q: !q, %k: !kv, %v: !kv, %sinks: tensor<4xf32>) -> !q {
  %m = "norm.sinks"(%sinks) : (tensor<4xf32>) -> !norm.modifier
  %out = "norm.attention"(%q, %k, %v, %m) {causal, softcap = 30.0 : f32} : (!q, !kv, !kv, !norm.modifier) -> !q
  return %out : !q
}

func.func @l2norm(%x: !x, %gain: f32) -> !x {
  %y = "norm.l2norm"(%x) {floor = 1.0e-12 : f32} : (!x) -> tensor<?x1x256xf32>
  %gains = "norm.broadcast"(%gain) : (f32) -> tensor<?x1x256xf32>
  %scaled = arith.mulf %y, %gains : tensor<?x1x256xf32>
  %z = arith.truncf %scaled : tensor<?x1x256xf32> to !x
  return %z : !x
}
