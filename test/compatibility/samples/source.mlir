!x = tensor<?x1024xbf16>
!y = tensor<?x1024xf32>
!q = tensor<?x1024xf8E4M3FNUZ>
!scales = tensor<?x8xf32, "column_major">

func.func @f(%x: !x, %r: !x, %w: tensor<1024xbf16>) -> (!q, !scales, !x) {
  %sum = "norm.fused_add"(%x, %r) : (!x, !x) -> !x
  %y = "norm.rmsnorm"(%sum, %w) {eps = 1.0e-6 : f32, weight_offset = 1.0 : f32} : (!x, tensor<1024xbf16>) -> !y
  %q, %scale = "norm.quant"(%y) : (!y) -> (!q, !scales)
  return %q, %scale, %sum : !q, !scales, !x
}
