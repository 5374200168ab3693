// RUN: norm-opt %s --split-input-file --inline --norm-fuse \
// RUN:   | FileCheck %s --implicit-check-not=call_indirect --implicit-check-not=poison \
// RUN:       --implicit-check-not=no_inline --implicit-check-not=norm.pinned

// An add and a norm on two sides of a call become one kernel. The weight turns out to be ones, and the
// statistic to be unused.
// CHECK-NOT:   @normalize
// CHECK-LABEL: func private @layer_kernel
// CHECK-NEXT:    %[[SUM:.*]] = "norm.fused_add"
// CHECK-NEXT:    %[[Y:[0-9]+]] = "norm.rmsnorm"(%[[SUM]]) {eps = 5.000000e-01 : f32}
// CHECK-NEXT:    return %[[Y]]
// CHECK-LABEL: func @layer(
// CHECK-NEXT:    call @layer_kernel
// CHECK-NEXT:    return
!x = tensor<?x64xbf16>
func.func private @normalize(%x: !x, %w: tensor<64xbf16>) -> (!x, tensor<?x1xf32>) {
  %y:2 = "norm.rmsnorm"(%x, %w) {eps = 0.5 : f32} : (!x, tensor<64xbf16>) -> (!x, tensor<?x1xf32>)
  return %y#0, %y#1 : !x, tensor<?x1xf32>
}
func.func @layer(%x: !x, %r: !x) -> !x {
  %ones = arith.constant dense<1.0> : tensor<64xbf16>
  %sum = "norm.fused_add"(%x, %r) : (!x, !x) -> !x
  %y:2 = call @normalize(%sum, %ones) : (!x, tensor<64xbf16>) -> (!x, tensor<?x1xf32>)
  return %y#0 : !x
}

// -----

// A callee may have several blocks, and a modifier stays next to its attention.
// CHECK-LABEL: func private @branches_kernel
// CHECK-NEXT:    %[[LENGTHS:.*]] = "norm.lengths"
// CHECK-NEXT:    "norm.attention"({{.*}}, %[[LENGTHS]]) {causal}
// CHECK-LABEL: func @branches(
// CHECK-NEXT:    cf.cond_br
// CHECK:         call @branches_kernel
!q = tensor<?x1x4x32xf16>
func.func private @attend_if(%c: i1, %q: !q, %n: tensor<?xi32>) -> !q {
  cf.cond_br %c, ^attend, ^skip
^attend:
  %lengths = "norm.lengths"(%n) : (tensor<?xi32>) -> !norm.modifier
  %out = "norm.attention"(%q, %q, %q, %lengths) {causal} : (!q, !q, !q, !norm.modifier) -> !q
  return %out : !q
^skip:
  return %q : !q
}
func.func @branches(%c: i1, %q: !q, %n: tensor<?xi32>) -> !q {
  %out = call @attend_if(%c, %q, %n) : (i1, !q, tensor<?xi32>) -> !q
  return %out : !q
}

// -----

// CHECK-LABEL: func @negative_recursion(
// CHECK-NEXT:    call @negative_recursion_kernel(
// CHECK-NEXT:    call @negative_recursion(
!x = tensor<?x64xf32>
func.func @negative_recursion(%x: !x) -> !x {
  %y = "norm.rotate"(%x) : (!x) -> !x
  %z = call @negative_recursion(%y) : (!x) -> !x
  return %z : !x
}

// -----

// CHECK-LABEL: func @negative_launches_stay
// CHECK-NEXT:    call @kernel
// CHECK-NEXT:    call @joint(
!x = tensor<?x64xf32>
func.func private @kernel(%x: !x) -> !x attributes {norm.kernel} {
  %y = arith.addf %x, %x : !x
  return %y : !x
}
func.func private @joint(%a: !x, %b: !x) -> (!x, !x) attributes {norm.one_launch} {
  %y = "norm.rmsnorm"(%a) {eps = 0.5 : f32} : (!x) -> !x
  %z = "norm.rmsnorm"(%b) {eps = 0.5 : f32} : (!x) -> !x
  return %y, %z : !x, !x
}
func.func @negative_launches_stay(%x: !x) -> (!x, !x) {
  %y = call @kernel(%x) : (!x) -> !x
  %z:2 = call @joint(%x, %y) : (!x, !x) -> (!x, !x)
  return %z#0, %z#1 : !x, !x
}
