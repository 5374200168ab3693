// RUN: norm-opt %s --split-input-file --norm-raise --verify-diagnostics | FileCheck %s

!rows = !torch.vtensor<[?,64],bf16>
!wide = !torch.vtensor<[?,64],f32>
!per_row = !torch.vtensor<[?,1],f32>
!weight = !torch.vtensor<[64],bf16>

// The sum goes straight into the norm, and the rounding before the weight is kept.
// CHECK-LABEL: func @llama
//  CHECK-SAME:   (%[[X:[^:]+]]: {{[^%]+}}%[[R:[^:]+]]: {{[^%]+}}%[[W:[^:]+]]:
//   CHECK-DAG:   %[[BX:.+]] = torch_c.to_builtin_tensor %[[X]]
//   CHECK-DAG:   %[[BR:.+]] = torch_c.to_builtin_tensor %[[R]]
//       CHECK:   %[[SUM:.+]] = "norm.fused_add"(%[[BX]], %[[BR]]) {{.*}} -> tensor<?x64xbf16>
//   CHECK-DAG:   %[[TOTAL:.+]] = torch_c.from_builtin_tensor %[[SUM]]
//   CHECK-DAG:   %[[BW:.+]] = torch_c.to_builtin_tensor %[[W]]
//       CHECK:   %[[Y:.+]] = "norm.rmsnorm"(%[[SUM]], %[[BW]]) {eps = 2.5{{0*}}e-01 : f32, round_before_weight = bf16}
//  CHECK-NEXT:   %[[OUT:.+]] = torch_c.from_builtin_tensor %[[Y]]
//  CHECK-NEXT:   return %[[OUT]], %[[TOTAL]]
func.func @llama(%x: !rows, %r: !rows, %w: !weight) -> (!rows, !rows) {
  %one = torch.constant.int 1
  %two = torch.constant.int 2
  %f32 = torch.constant.int 6
  %eps = torch.constant.float 0.25
  %true = torch.constant.bool true
  %none = torch.constant.none
  %last = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %sum = torch.aten.add.Tensor %x, %r, %one : !rows, !rows, !torch.int -> !rows
  %h = torch.prims.convert_element_type %sum, %f32 : !rows, !torch.int -> !wide
  %square = torch.aten.pow.Tensor_Scalar %h, %two : !wide, !torch.int -> !wide
  %mean = torch.aten.mean.dim %square, %last, %true, %none
      : !wide, !torch.list<int>, !torch.bool, !torch.none -> !per_row
  %shifted = torch.aten.add.Scalar %mean, %eps, %one : !per_row, !torch.float, !torch.int -> !per_row
  %rstd = torch.aten.rsqrt %shifted : !per_row -> !per_row
  %normal = torch.aten.mul.Tensor %h, %rstd : !wide, !per_row -> !wide
  // An assertion about a type is no user.
  torch.aten._assert_tensor_metadata %normal, %none, %none, %f32, %none, %none
      : !wide, !torch.none, !torch.none, !torch.int, !torch.none, !torch.none
  %rounded = torch.aten.type_as %normal, %x : !wide, !rows -> !rows
  %y = torch.aten.mul.Tensor %w, %rounded : !weight, !rows -> !rows
  return %y, %sum : !rows, !rows
}

// -----

!rows = !torch.vtensor<[?,4,8],f32>
!weight = !torch.vtensor<[4,8],f32>

// CHECK-LABEL: func @two_axes_and_no_weight
//   CHECK-DAG:   %[[X:.+]] = tensor.collapse_shape {{.*}} into tensor<?x32xf32>
//   CHECK-DAG:   %[[ONES:.+]] = arith.constant dense<1.0{{.*}}> : tensor<32xf32>
//   CHECK-DAG:   %[[B:.+]] = tensor.collapse_shape {{.*}} into tensor<32xf32>
//       CHECK:   %[[Y:.+]] = "norm.layernorm"(%[[X]], %[[ONES]], %[[B]])
//       CHECK:   tensor.expand_shape %[[Y]] {{.*}} into tensor<?x4x8xf32>
//   CHECK-NOT:   torch.aten
func.func @two_axes_and_no_weight(%x: !rows, %b: !weight) -> !rows {
  %four = torch.constant.int 4
  %eight = torch.constant.int 8
  %eps = torch.constant.float 0.25
  %true = torch.constant.bool true
  %none = torch.constant.none
  %shape = torch.prim.ListConstruct %four, %eight : (!torch.int, !torch.int) -> !torch.list<int>
  %y = torch.aten.layer_norm %x, %shape, %none, %b, %eps, %true
      : !rows, !torch.list<int>, !torch.none, !weight, !torch.float, !torch.bool -> !rows
  return %y : !rows
}

// -----

!rows = !torch.vtensor<[?,?,8],f32>

// The view may swap the two dynamic sizes, so the add cannot be redone in the norm's shape.
// CHECK-LABEL: func @negative_view_of_dynamic_sizes
//   CHECK-NOT:   norm.fused_add
//       CHECK:   %[[VIEW:.+]] = torch.aten.view
//       CHECK:   %[[X:.+]] = torch_c.to_builtin_tensor %[[VIEW]]
//       CHECK:   "norm.rmsnorm"(%[[X]]) {eps = 1.1920929E-7 : f32}
func.func @negative_view_of_dynamic_sizes(%x: !rows, %r: !rows, %sizes: !torch.list<int>) -> !rows {
  %one = torch.constant.int 1
  %eight = torch.constant.int 8
  %none = torch.constant.none
  %row = torch.prim.ListConstruct %eight : (!torch.int) -> !torch.list<int>
  %sum = torch.aten.add.Tensor %x, %r, %one : !rows, !rows, !torch.int -> !rows
  %view = torch.aten.view %sum, %sizes : !rows, !torch.list<int> -> !rows
  %y = torch.aten.rms_norm %view, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  return %y : !rows
}

// -----

!rows = !torch.vtensor<[2,?],f16>

// CHECK-LABEL: func @in_a_branch_with_a_dynamic_row
//       CHECK:   torch.prim.If
//       CHECK:     "norm.rmsnorm"{{.*}} -> tensor<2x?xf16>
//       CHECK:   else
func.func @in_a_branch_with_a_dynamic_row(%x: !rows, %n: !torch.int, %flag: !torch.bool) -> !rows {
  %none = torch.constant.none
  %row = torch.prim.ListConstruct %n : (!torch.int) -> !torch.list<int>
  %result = torch.prim.If %flag -> (!rows) {
    %y = torch.aten.rms_norm %x, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
    torch.prim.If.yield %y : !rows
  } else {
    torch.prim.If.yield %x : !rows
  }
  return %result : !rows
}

// -----

!unknown = !torch.vtensor<*,f32>
!rows = !torch.vtensor<[2,8],f32>

// CHECK-LABEL: func @negative_unreadable
//   CHECK-NOT:   "norm.
//       CHECK:   return
func.func @negative_unreadable(%x: !unknown, %y: !rows, %row: !torch.list<int>) -> (!unknown, !rows, !rows) {
  %none = torch.constant.none
  %unranked = torch.aten.rms_norm %x, %row, %none, %none
      : !unknown, !torch.list<int>, !torch.none, !torch.none -> !unknown
  %unknown_axes = torch.aten.rms_norm %y, %row, %none, %none
      : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  %too_few_operands = torch.operator "torch.aten._fused_rms_norm"(%y) : (!rows) -> !rows
  return %unranked, %unknown_axes, %too_few_operands : !unknown, !rows, !rows
}
