// RUN: norm-opt %s --norm-canonicalize | FileCheck %s

// test/execution/test_canonicalize.py runs each function but the negative ones before and after the pass.

!x = tensor<?x64xbf16>
!wide = tensor<?x64xf32>
!w = tensor<64xbf16>
!row = tensor<?x1xf32>
!codes = tensor<?x64xf8E4M3FN>

// CHECK-LABEL: func @unused_statistics
// CHECK-NEXT:    %[[N:[0-9]+]] = "norm.rmsnorm"
// CHECK-NEXT:    %[[Y:[0-9]+]] = "norm.layernorm"(%[[N]]) {{.*}}other.note
// CHECK-NEXT:    return %[[Y]]
func.func @unused_statistics(%x: !x) -> !x {
  %n:2 = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!x) -> (!x, !row)
  %y:3 = "norm.layernorm"(%n#0) {eps = 1.0e-6 : f32, other.note} : (!x) -> (!x, !row, !row)
  %dead = "norm.fused_add"(%x, %x) : (!x, !x) -> !x
  return %y#0 : !x
}

// CHECK-LABEL: func @negative_one_statistic_is_used
// CHECK-NEXT:    :3 = "norm.layernorm"
func.func @negative_one_statistic_is_used(%x: !x) -> !row {
  %y:3 = "norm.layernorm"(%x) {eps = 1.0e-6 : f32} : (!x) -> (!x, !row, !row)
  return %y#1 : !row
}

// CHECK-LABEL: func @negative_unused_dbias
// CHECK-NEXT:    :3 = "norm.rmsnorm_backward"
func.func @negative_unused_dbias(%dy: !x, %x: !x, %rstd: !row, %w: !w) -> (!x, !w) {
  %d:3 = "norm.rmsnorm_backward"(%dy, %x, %rstd, %w) : (!x, !x, !row, !w) -> (!x, !w, !w)
  return %d#0, %d#1 : !x, !w
}

// CHECK-LABEL: func @unused_lse
// CHECK-NEXT:    %{{[0-9]+}} = "norm.attention"(%{{[^)]*}}) {causal} :
!q = tensor<1x2x1x16xf16>
!k = tensor<1x4x1x16xf16>
func.func @unused_lse(%q: !q, %k: !k, %v: !k) -> !q {
  %out:2 = "norm.attention"(%q, %k, %v) {causal, align = "last"} : (!q, !k, !k) -> (!q, tensor<1x2x1xf32>)
  return %out#0 : !q
}

// CHECK-LABEL: func @defaults
// CHECK-NEXT:    "norm.l2norm"(%{{[^)]*}}) :
// CHECK-NEXT:    "norm.rotate"(%{{[^)]*}}) :
// CHECK-NEXT:    "norm.quant"(%{{[^)]*}}) :
func.func @defaults(%x: !x, %w: !w) -> (tensor<?x64xi8>, !row) {
  %n = "norm.l2norm"(%x, %w) {eps = 0.0 : f32, gain = 1.0 : f32, weight_offset = 0.0 : f32} : (!x, !w) -> !x
  %y = "norm.rotate"(%n) {style = "half"} : (!x) -> !x
  %q:2 = "norm.quant"(%y) {guard = "zero", rounding = "nearest_even", zero_scale = 1.0 : f32}
      : (!x) -> (tensor<?x64xi8>, !row)
  return %q#0, %q#1 : tensor<?x64xi8>, !row
}

// The scale would be computed in another order without the product by the gain.
// CHECK-LABEL: func @negative_other_attributes
// CHECK-NEXT:    "norm.l2norm"{{.*}} {gain = 1.0
// CHECK-NEXT:    "norm.quant"{{.*}} {guard = "none"}
func.func @negative_other_attributes(%x: !x, %w: !w) -> (!codes, !row) {
  %y = "norm.l2norm"(%x, %w) {gain = 1.0 : f32} : (!x, !w) -> !wide
  %q:2 = "norm.quant"(%y) {guard = "none"} : (!wide) -> (!codes, !row)
  return %q#0, %q#1 : !codes, !row
}

// The rounding before the weight stays.
// CHECK-LABEL: func @weight_of_ones
// CHECK-SAME:    (%[[X:.*]]: tensor
// CHECK-NEXT:    %[[A:.*]] = "norm.rmsnorm"(%[[X]]) {eps = {{.*}} : f32, round_before_weight = f16} :
// CHECK-NEXT:    "norm.layernorm"(%[[A]]) {eps = {{[^,]*}}} :
func.func @weight_of_ones(%x: !x) -> (!x, !wide) {
  %ones = arith.constant dense<1.0> : tensor<64xf32>
  %a = "norm.rmsnorm"(%x, %ones) {eps = 1.0e-6 : f32, round_before_weight = f16} : (!x, tensor<64xf32>) -> !x
  %zero = arith.constant 0.0 : bf16
  %zeros = "norm.broadcast"(%zero) : (bf16) -> !w
  %b = "norm.layernorm"(%a, %zeros) {eps = 1.0e-6 : f32, weight_offset = 1.0 : f32} : (!x, !w) -> !wide
  return %a, %b : !x, !wide
}

// CHECK-LABEL: func @negative_group_weight
// CHECK:         "norm.groupnorm"(%{{[^,]*}}, %{{[^,]*}}) {
!groups = tensor<?x1x1x64xf16>
func.func @negative_group_weight(%x: !groups) -> !groups {
  %ones = arith.constant dense<1.0> : tensor<1xf16>
  %y = "norm.groupnorm"(%x, %ones) {eps = 1.0e-6 : f32} : (!groups, tensor<1xf16>) -> !groups
  return %y : !groups
}

// CHECK-LABEL: func @ones_in_a_quantiser
// CHECK-NEXT:    %[[Y:.*]] = "norm.rmsnorm"(%{{[a-z0-9]+}}) {
// CHECK-NEXT:    "norm.quant"(%[[Y]]) :
// CHECK-NEXT:    "norm.quant_static"(%[[Y]]) :
func.func @ones_in_a_quantiser(%x: !x) -> (!codes, !row, tensor<?x64xi8>) {
  %ones = arith.constant dense<1.0> : !w
  %one = arith.constant dense<1.0> : tensor<1xf32>
  %y = "norm.rmsnorm"(%x, %ones) {eps = 1.0e-6 : f32} : (!x, !w) -> !wide
  %q:2 = "norm.quant"(%y, %ones) : (!wide, !w) -> (!codes, !row)
  %fixed = "norm.quant_static"(%y, %one) : (!wide, tensor<1xf32>) -> tensor<?x64xi8>
  return %q#0, %q#1, %fixed : !codes, !row, tensor<?x64xi8>
}

// Adding a bias of +0 turns -0 into +0. The bound of norm.quant_bounded is no scale.
// CHECK-LABEL: func @negative_not_a_factor_of_one
// CHECK:         "norm.rmsnorm"(%{{[^,]*}}, %{{[^,]*}}) {{.*}}weight_offset
// CHECK-NEXT:    "norm.rmsnorm"(%{{[^,]*}}, %{{[^,]*}}, %{{[^,]*}}) {
// CHECK-NEXT:    "norm.quant_bounded"(%{{[^,]*}}, %{{[^,]*}}) :
func.func @negative_not_a_factor_of_one(%x: !x) -> (!x, !x, !codes) {
  %ones = arith.constant dense<1.0> : !w
  %zeros = arith.constant dense<0.0> : !w
  %one = arith.constant dense<1.0> : tensor<1xf32>
  %a = "norm.rmsnorm"(%x, %ones) {eps = 1.0e-6 : f32, weight_offset = 1.0 : f32} : (!x, !w) -> !x
  %b = "norm.rmsnorm"(%x, %ones, %zeros) {eps = 1.0e-6 : f32} : (!x, !w, !w) -> !x
  %q:2 = "norm.quant_bounded"(%x, %one) : (!x, tensor<1xf32>) -> (!codes, !row)
  return %a, %b, %q#0 : !x, !x, !codes
}

// Without the weight, the product by rstd would contract into the sum for the next mean.
// CHECK-LABEL: func @negative_weight_before_a_sum
// CHECK:         "norm.rmsnorm"(%{{[^,]*}}, %{{[^,]*}}) {
func.func @negative_weight_before_a_sum(%x: !x) -> !wide {
  %ones = arith.constant dense<1.0> : !w
  %n = "norm.rmsnorm"(%x, %ones) {eps = 1.0e-6 : f32} : (!x, !w) -> !wide
  %y = "norm.layernorm"(%n) {eps = 1.0e-6 : f32} : (!wide) -> !wide
  return %y : !wide
}

// CHECK-LABEL: func @broadcasts
// CHECK-SAME:    (%[[X:.*]]: tensor<?x64xbf16>, %[[W:.*]]: tensor<64xbf16>)
// CHECK-NEXT:    %[[ROWS:.*]] = "norm.rows"(%[[X]])
// CHECK-NEXT:    %[[WIDE:.*]] = "norm.broadcast"(%[[W]]) : (tensor<64xbf16>) -> tensor<?x64xbf16>
// CHECK-NEXT:    arith.mulf %[[ROWS]], %[[WIDE]]
func.func @broadcasts(%x: !x, %w: !w) -> !x {
  %once = "norm.rows"(%x) : (!x) -> !x
  %same = "norm.broadcast"(%once) : (!x) -> !x
  %twice = "norm.rows"(%same) : (!x) -> !x
  %one_row = "norm.broadcast"(%w) : (!w) -> tensor<1x64xbf16>
  %wide = "norm.broadcast"(%one_row) : (tensor<1x64xbf16>) -> !x
  %y = arith.mulf %twice, %wide : !x
  return %y : !x
}

// CHECK-LABEL: func @negative_broadcasts_that_do_something
// CHECK-COUNT-4: "norm.broadcast"
func.func @negative_broadcasts_that_do_something(%s: tensor<?x?xf16>, %three: tensor<3xf16>)
    -> (tensor<?x?xf16>, tensor<?x?xf16, "column_major">, tensor<64xf16>) {
  %by_groups = "norm.broadcast"(%s) {group_size = 32} : (tensor<?x?xf16>) -> tensor<?x?xf16>
  %laid_out = "norm.broadcast"(%s) : (tensor<?x?xf16>) -> tensor<?x?xf16, "column_major">
  %any = "norm.broadcast"(%three) : (tensor<3xf16>) -> tensor<?xf16>
  %wide = "norm.broadcast"(%any) : (tensor<?xf16>) -> tensor<64xf16>
  return %by_groups, %laid_out, %wide : tensor<?x?xf16>, tensor<?x?xf16, "column_major">, tensor<64xf16>
}

// Without the broadcast, --norm-merge-reductions would take the amax before the product by rstd.
// CHECK-LABEL: func @negative_broadcast_between_reductions
// CHECK:         "norm.broadcast"
func.func @negative_broadcast_between_reductions(%x: !x, %w: !w) -> (!codes, !row) {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0e-6 : f32} : (!x, !w) -> !wide
  %same = "norm.broadcast"(%y) : (!wide) -> !wide
  %q:2 = "norm.quant"(%same) : (!wide) -> (!codes, !row)
  return %q#0, %q#1 : !codes, !row
}

// Without the broadcasts, the kernel would keep one value fewer, and dweight's reader could join another.
// CHECK-LABEL: func @negative_broadcasts_that_affect_a_schedule
// CHECK-COUNT-2: "norm.broadcast"
func.func @negative_broadcasts_that_affect_a_schedule(%dy: !x, %x: !x, %rstd: !row, %w: !w) -> (!x, !w) {
  %copy = "norm.broadcast"(%x) : (!x) -> !x
  %d:2 = "norm.rmsnorm_backward"(%dy, %copy, %rstd, %w) : (!x, !x, !row, !w) -> (!x, !w)
  %dx = "norm.fused_add"(%d#0, %x) : (!x, !x) -> !x
  %same = "norm.broadcast"(%d#1) : (!w) -> !w
  %dw = "norm.fused_add"(%same, %w) : (!w, !w) -> !w
  return %dx, %dw : !x, !w
}
