// One decode step of Llama-3-8B's attention: 32 heads share 8 KV heads, in a cache with pages of 16 tokens.
func.func @decode(%q: tensor<?x1x32x128xbf16>, %k: tensor<?x16x8x128xbf16>, %v: tensor<?x16x8x128xbf16>,
    %table: tensor<?x?xi32>, %lengths: tensor<?xi32>) -> tensor<?x1x32x128xbf16> {
  %pages = "norm.pages"(%table) : (tensor<?x?xi32>) -> !norm.modifier
  %ends = "norm.lengths"(%lengths) : (tensor<?xi32>) -> !norm.modifier
  %out = "norm.attention"(%q, %k, %v, %pages, %ends) : (tensor<?x1x32x128xbf16>, tensor<?x16x8x128xbf16>,
      tensor<?x16x8x128xbf16>, !norm.modifier, !norm.modifier) -> tensor<?x1x32x128xbf16>
  return %out : tensor<?x1x32x128xbf16>
}
