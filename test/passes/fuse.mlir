// RUN: norm-opt %s --split-input-file --allow-unregistered-dialect --norm-fuse | FileCheck %s
// RUN: norm-opt %variants --norm-fuse --norm-fuse | grep -cF "norm.kernel" | grep -x 8

!t = tensor<?x64xf16>

// A function that is one cluster keeps its order of arguments and results.
// CHECK-LABEL: func.func private @whole_kernel
// CHECK-SAME: (%[[W:[a-z0-9]+]]: tensor<64xf16>, %[[X:[a-z0-9]+]]: {{.*}} attributes {norm.kernel}
// CHECK-NEXT: %[[SUM:.*]] = "norm.fused_add"(%[[X]], %[[X]])
// CHECK-NEXT: %[[Y:.*]] = "norm.rmsnorm"(%[[SUM]], %[[W]])
// CHECK-NEXT: return %[[Y]], %[[SUM]]
// CHECK-LABEL: func.func @whole(
// CHECK-NEXT: %[[R:.*]]:2 = call @whole_kernel
// CHECK-NEXT: return %[[R]]#0, %[[R]]#1
func.func @whole(%w: tensor<64xf16>, %x: !t) -> (!t, !t) {
  %sum = "norm.fused_add"(%x, %x) : (!t, !t) -> !t
  %y = "norm.rmsnorm"(%sum, %w) {eps = 1.0 : f32} : (!t, tensor<64xf16>) -> !t
  return %y, %sum : !t, !t
}

// -----

!t = tensor<?x64xf16>

// The second add reads the first, but joining them would put the layer inside the kernel. Both sites then
// call one kernel, and the sum's early user moves below the call.
// CHECK-LABEL: func.func private @layers_kernel
// CHECK-NOT: func.func private
// CHECK-LABEL: func.func @layers(
// CHECK-NEXT: %[[A:.*]]:2 = call @layers_kernel
// CHECK-NEXT: %[[EARLY:.*]] = math.cos %[[A]]#0
// CHECK-NEXT: %[[H:.*]] = "test.layer"(%[[A]]#1, %[[EARLY]])
// CHECK-NEXT: call @layers_kernel(%[[H]], %[[A]]#0)
func.func @layers(%x: !t, %r: !t) -> !t {
  %s1 = "norm.fused_add"(%x, %r) : (!t, !t) -> !t
  %early = math.cos %s1 : !t
  %y1 = "norm.rmsnorm"(%s1) {eps = 1.0 : f32} : (!t) -> !t
  %h = "test.layer"(%y1, %early) : (!t, !t) -> !t
  %s2 = "norm.fused_add"(%h, %s1) : (!t, !t) -> !t
  %y2 = "norm.rmsnorm"(%s2) {eps = 1.0 : f32} : (!t) -> !t
  %out = "test.layer"(%y2, %s2) : (!t, !t) -> !t
  return %out : !t
}

// -----

!t = tensor<?x64xf16>

// CHECK-LABEL: func.func private @_2_norms_kernel
// CHECK-NEXT: norm.fused_add
// CHECK-NEXT: norm.rmsnorm
// CHECK-NEXT: norm.layernorm
// CHECK-NEXT: return
func.func @"2 norms"(%x: !t) -> (!t, !t) {
  %sum = "norm.fused_add"(%x, %x) : (!t, !t) -> !t
  %a = "norm.rmsnorm"(%sum) {eps = 1.0 : f32} : (!t) -> !t
  %dead = "norm.rmsnorm"(%a) {eps = 2.0 : f32} : (!t) -> !t
  %b = "norm.layernorm"(%sum) {eps = 1.0 : f32} : (!t) -> !t
  return %a, %b : !t, !t
}

// -----

!t = tensor<?x64xf16>

// CHECK-LABEL: func.func @negative_other_eps(
// CHECK-NEXT: call @negative_other_eps_kernel(
// CHECK-NEXT: call @negative_other_eps_kernel_1(
func.func @negative_other_eps(%x: !t, %z: !t) -> (!t, !t) {
  %a = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (!t) -> !t
  %b = "norm.rmsnorm"(%z) {eps = 2.0 : f32} : (!t) -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: func.func @negative_other_rows(
// CHECK-COUNT-2: call
func.func @negative_other_rows(%x: !t, %w: tensor<64xf16>) -> !t {
  %twice = "norm.fused_add"(%w, %w) : (tensor<64xf16>, tensor<64xf16>) -> tensor<64xf16>
  %y = "norm.rmsnorm"(%x, %twice) {eps = 1.0 : f32} : (!t, tensor<64xf16>) -> !t
  return %y : !t
}

// CHECK-LABEL: func.func @negative_side_effect(
// CHECK-NEXT: call
// CHECK-NEXT: test.print
// CHECK-NEXT: call
func.func @negative_side_effect(%x: !t) -> !t {
  %sum = "norm.fused_add"(%x, %x) : (!t, !t) -> !t
  "test.print"(%sum) : (!t) -> ()
  %y = "norm.rmsnorm"(%sum) {eps = 1.0 : f32} : (!t) -> !t
  return %y : !t
}

// -----

!t = tensor<?x?x64xf16>
!b = tensor<?x1x64xf16>

// Elementwise neighbours join. So do copies of the constants and small ops behind a broadcast.
// CHECK-LABEL: func.func private @neighbours_kernel
// CHECK-DAG: math.tanh
// CHECK-DAG: arith.negf {{.*}} : tensor<?x1x64xf16>
// CHECK-DAG: norm.rmsnorm
// CHECK: arith.mulf
// CHECK-LABEL: func.func @neighbours(
// CHECK-NEXT: call
// CHECK-NEXT: return
func.func @neighbours(%x: !t, %b: !b) -> !t {
  %before = math.tanh %x : !t
  %minus = arith.negf %b : !b
  %wide = "norm.broadcast"(%minus) : (!b) -> !t
  %y = "norm.rmsnorm"(%before) {eps = 1.0 : f32} : (!t) -> !t
  %after = arith.mulf %y, %wide : !t
  return %after : !t
}

// The two norms' dynamic sizes may differ, so a shared broadcast does not make them one kernel.
// CHECK-LABEL: func.func @negative_shared_broadcast(
// CHECK-COUNT-2: call
// CHECK-NEXT: return
func.func @negative_shared_broadcast(%x: !t, %z: !t, %w: tensor<64xf16>) -> (!t, !t) {
  %wide = "norm.broadcast"(%w) : (tensor<64xf16>) -> !t
  %a = "norm.fused_add"(%x, %wide) : (!t, !t) -> !t
  %b = "norm.fused_add"(%z, %wide) : (!t, !t) -> !t
  return %a, %b : !t, !t
}

// CHECK-LABEL: func.func @negative_no_norm_op(
// CHECK-NEXT: math.exp
func.func @negative_no_norm_op(%x: !t) -> !t {
  %y = math.exp %x : !t
  return %y : !t
}
