// RUN: split-file %s %t
// RUN: norm-opt %t/valid.mlir --norm-to-linalg \
// RUN:   | FileCheck %t/valid.mlir --implicit-check-not=norm.
// RUN: norm-opt %t/sums.mlir --norm-fuse --norm-decompose --norm-schedule --norm-to-linalg \
// RUN:   | FileCheck %t/sums.mlir --implicit-check-not=norm. --implicit-check-not=tensor.pad
// RUN: norm-opt %t/invalid.mlir --norm-to-linalg --split-input-file --verify-diagnostics

//--- valid.mlir

// CHECK-DAG: #[[$PER_ROW:.*]] = affine_map<(d0, d1) -> (d0, 0)>
// CHECK-DAG: #[[$PER_COLUMN:.*]] = affine_map<(d0, d1) -> (d1)>

// The rounding before the weight stays. The root is taken once a row.
// CHECK-LABEL: func @rounds_before_weight
// CHECK-SAME:    (%[[X:.*]]: tensor<?x64xbf16>,
// CHECK:         %[[ROWS:.*]] = tensor.dim %[[X]]
// CHECK:         tensor.empty(%[[ROWS]]) : tensor<?x64xf32>
// CHECK-NOT:     tensor.expand_shape
// CHECK:         iterator_types = ["parallel", "reduction"]
// CHECK:           math.rsqrt
// CHECK-NEXT:      linalg.yield
// CHECK-NEXT:    -> tensor<?x1xf32>
// CHECK:         %[[Y:.*]] = linalg.generic
// CHECK-SAME:      #[[$PER_ROW]], #[[$PER_COLUMN]]
// CHECK:           %[[ROUNDED:.*]] = arith.truncf %{{.*}} : f32 to bf16
// CHECK-NEXT:      %[[AGAIN:.*]] = arith.extf %[[ROUNDED]]
// CHECK-NEXT:      %[[WEIGHTED:.*]] = arith.mulf %[[AGAIN]],
// CHECK-NEXT:      arith.truncf %[[WEIGHTED]] : f32 to bf16
// CHECK:         return %[[Y]]
func.func @rounds_before_weight(%x: tensor<?x64xbf16>, %w: tensor<64xbf16>) -> tensor<?x64xbf16> {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32, round_before_weight = bf16}
      : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
  return %y : tensor<?x64xbf16>
}

// Each op's result is a tensor, so the second add does not repeat the first.
// CHECK-LABEL: func @chain
// CHECK-SAME:    (%[[X:.*]]: tensor<4x8xf32>, %[[R:.*]]: tensor<4x8xf32>)
// CHECK:         %[[FIRST:.*]] = linalg.generic {{.*}} ins(%[[X]], %[[R]] :
// CHECK:         linalg.generic {{.*}} ins(%[[FIRST]], %[[R]] :
func.func @chain(%x: tensor<4x8xf32>, %r: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %a = "norm.fused_add"(%x, %r) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  %b = "norm.fused_add"(%a, %r) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  return %b : tensor<4x8xf32>
}

// One broadcast serves two sizes, as it may after CSE. Any elementwise op can follow it.
// CHECK-LABEL: func @shared_broadcast
// CHECK-SAME:    (%[[A:.*]]: tensor<?xf32>, %[[B:.*]]: tensor<?xf32>, %[[S:.*]]: f32)
// CHECK:         %[[SIZE_A:.*]] = tensor.dim %[[A]]
// CHECK:         tensor.empty(%[[SIZE_A]])
// CHECK:           arith.addf %{{.*}}, %[[S]] : f32
// CHECK:         %[[SIZE_B:.*]] = tensor.dim %[[B]]
// CHECK:         tensor.empty(%[[SIZE_B]])
// CHECK:           math.powf %{{.*}}, %[[S]] : f32
func.func @shared_broadcast(%a: tensor<?xf32>, %b: tensor<?xf32>, %s: f32) -> (tensor<?xf32>, tensor<?xf32>) {
  %wide = "norm.broadcast"(%s) : (f32) -> tensor<?xf32>
  %y = arith.addf %a, %wide : tensor<?xf32>
  %z = math.powf %b, %wide : tensor<?xf32>
  return %y, %z : tensor<?xf32>, tensor<?xf32>
}

// CHECK-LABEL: func @size_implied_by_x
// CHECK-SAME:    %[[X:[^:]*]]: tensor<2x?xf32>)
// CHECK:           arith.maxnumf
// CHECK:         %[[LENGTH:.*]] = tensor.dim %[[X]]
// CHECK-NEXT:    tensor.empty(%[[LENGTH]]) : tensor<2x?xf32>
func.func @size_implied_by_x(%unused: tensor<?xf32>, %x: tensor<2x?xf32>) -> tensor<2x?xf32>
    attributes {norm.kernel} {
  %amax = "norm.reduce"(%x) {kind = "amaxnum"} : (tensor<2x?xf32>) -> tensor<2x1xf32>
  %wide = "norm.broadcast"(%amax) : (tensor<2x1xf32>) -> tensor<2x?xf32>
  return %wide : tensor<2x?xf32>
}

// CHECK-LABEL: func @mxfp4
// CHECK:         tensor.expand_shape {{.*}} into tensor<?x2x32xf32>
// CHECK:           arith.bitcast %{{.*}} : i8 to f8E8M0FNU
// CHECK:           %[[GROUP:.*]] = arith.divui
// CHECK:           tensor.extract %{{.*}}[%{{.*}}, %[[GROUP]]] : tensor<?x2xf32>
// CHECK:           arith.truncf %{{.*}} : f32 to f4E2M1FN
func.func @mxfp4(%x: tensor<?x64xf32>) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>) {
  %q, %scale = "norm.quant"(%x) : (tensor<?x64xf32>) -> (tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>)
  return %q, %scale : tensor<?x64xf4E2M1FN>, tensor<?x2xf8E8M0FNU>
}

// As in a kernel, a 16-bit op computes in f32, and loses the flags that would let LLVM drop its rounding.
// CHECK-LABEL: func @neighbour
// CHECK:           %[[PRODUCT:.*]] = arith.mulf %{{[^ ]*}}, %{{[^ ]*}} : f32
// CHECK-NEXT:      arith.truncf %[[PRODUCT]] : f32 to bf16
func.func @neighbour(%x: tensor<?x8xbf16>, %s: bf16) -> tensor<?x8xbf16> {
  %wide = "norm.broadcast"(%s) : (bf16) -> tensor<?x8xbf16>
  %y = arith.mulf %x, %wide fastmath<fast> : tensor<?x8xbf16>
  return %y : tensor<?x8xbf16>
}

// A maximum is exact in any order.
// CHECK-LABEL: func @negative_amax_in_chunks
// CHECK-NOT:     tensor.expand_shape
// CHECK:           arith.maximumf
func.func @negative_amax_in_chunks(%x: tensor<2x8192xf32>) -> tensor<2x1xf32> {
  %amax = "norm.reduce"(%x) {kind = "amax"} : (tensor<2x8192xf32>) -> tensor<2x1xf32>
  return %amax : tensor<2x1xf32>
}

// CHECK-LABEL: func @negative_other_ops
// CHECK:         %[[SUM:.*]] = linalg.generic
// CHECK:         math.exp %[[SUM]] : tensor<4x8xf32>
func.func @negative_other_ops(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %sum = "norm.fused_add"(%x, %x) : (tensor<4x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
  %y = math.exp %sum : tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// CHECK-LABEL: func @negative_unused
// CHECK-NEXT:    return
func.func @negative_unused(%x: tensor<4x8xf32>) {
  %y = "norm.layernorm"(%x) {eps = 1.0e-5 : f32} : (tensor<4x8xf32>) -> tensor<4x8xf32>
  return
}

// Codes are widened inside the one contraction, and the bias comes before the one rounding.
// CHECK-LABEL: func @linear
// CHECK:         %[[SUMS:.*]] = linalg.generic {{.*}} ["parallel", "parallel", "reduction"]}
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      arith.extf {{.*}} bf16 to f32
// CHECK-NEXT:      arith.extf {{.*}} f8E4M3FN to f32
// CHECK-NEXT:      arith.mulf
// CHECK-NEXT:      arith.addf
// CHECK:         linalg.generic {{.*}} ins(%[[SUMS]], %{{.*}} : tensor<?x16xf32>, tensor<16xf32>)
// CHECK:           arith.addf
// CHECK-NEXT:      arith.truncf
func.func @linear(%x: tensor<?x64xbf16>, %w: tensor<16x64xf8E4M3FN>, %b: tensor<16xf32>) -> tensor<?x16xbf16> {
  %n = "norm.rows"(%x) : (tensor<?x64xbf16>) -> tensor<?x64xbf16>
  %y = "norm.linear"(%n, %w, %b) : (tensor<?x64xbf16>, tensor<16x64xf8E4M3FN>, tensor<16xf32>) -> tensor<?x16xbf16>
  return %y : tensor<?x16xbf16>
}

//--- sums.mlir

// CHECK-LABEL: func private @whole_chunks_kernel
// CHECK:         %[[CHUNKS:.*]] = tensor.expand_shape {{.*}} into tensor<?x128x64xf32>
// CHECK:         %[[SUMS:.*]] = linalg.generic {{.*}} "reduction"]} ins(%[[CHUNKS]] :
// CHECK:         "reduction"]} ins(%[[SUMS]] :
func.func @whole_chunks(%x: tensor<?x8192xf16>) -> tensor<?x8192xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (tensor<?x8192xf16>) -> tensor<?x8192xf16>
  return %y : tensor<?x8192xf16>
}

// CHECK-LABEL: func private @odd_width_kernel
// CHECK:         %[[PADDED:.*]] = tensor.pad %{{.*}} low[0, 0] high[0, 63]
// CHECK:         tensor.expand_shape %[[PADDED]] {{.*}} into tensor<?x13x64xf32>
func.func @odd_width(%x: tensor<?x769xf16>) -> tensor<?x769xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (tensor<?x769xf16>) -> tensor<?x769xf16>
  return %y : tensor<?x769xf16>
}

//--- invalid.mlir

func.func @no_size(%s: f32, %other: tensor<?xf32>) -> (tensor<?xf32>, tensor<?xf32>) {
  // expected-error@+1 {{cannot tell the dynamic sizes of tensor<?xf32>}}
  %wide = "norm.broadcast"(%s) : (f32) -> tensor<?xf32>
  return %wide, %other : tensor<?xf32>, tensor<?xf32>
}

// -----

// expected-error@+1 {{--norm-to-linalg works on tensors, but @lowered is past --norm-to-vector}}
func.func private @lowered(tensor<?x8xf32>) -> tensor<?x8xf32> attributes {norm.kernel}

// -----

func.func @laid_out(%x: tensor<?x64xf32>) -> tensor<?x2xf32, "column_major"> {
  // expected-error@+1 {{cannot express the layout of tensor<?x2xf32, "column_major">; use row-major scales}}
  %q, %scale = "norm.quant"(%x) : (tensor<?x64xf32>) -> (tensor<?x64xi8>, tensor<?x2xf32, "column_major">)
  return %scale : tensor<?x2xf32, "column_major">
}

// -----

!q = tensor<?x1x4x32xf16>
func.func @attention(%q: !q, %n: tensor<?xi32>) -> !q {
  %lengths = "norm.lengths"(%n) : (tensor<?xi32>) -> !norm.modifier
  // expected-error@+1 {{--norm-to-linalg cannot express 'norm.attention'}}
  %out = "norm.attention"(%q, %q, %q, %lengths) : (!q, !q, !q, !norm.modifier) -> !q
  return %out : !q
}

// -----

!rows = tensor<?x8xf16>
func.func @store(%x: !rows, %cache: !rows, %slots: tensor<?x1xi32>) -> !rows {
  // expected-error@+1 {{--norm-to-linalg cannot express 'norm.store', which is a scatter}}
  %new = "norm.store"(%x, %cache, %slots) : (!rows, !rows, tensor<?x1xi32>) -> !rows
  return %new : !rows
}
