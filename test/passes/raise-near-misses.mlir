// RUN: norm-opt %s --norm-raise=explain --verify-diagnostics | FileCheck %s --check-prefixes=CHECK,EXACT
// RUN: norm-opt %s --norm-raise=f32-statistics 2>&1 | FileCheck %s --check-prefixes=CHECK,WIDENED --implicit-check-not=remark

!rows = !torch.vtensor<[8,8],bf16>
!per_row = !torch.vtensor<[8,1],bf16>
!per_column = !torch.vtensor<[1,8],bf16>

// CHECK-LABEL: func @negative_16_bit_statistics
//   EXACT-NOT:   "norm.
//       EXACT:   torch.aten.rsqrt
//     WIDENED:   "norm.rmsnorm"{{.*}} -> tensor<8x8xbf16>
func.func @negative_16_bit_statistics(%x: !rows) -> !rows {
  %one = torch.constant.int 1
  %true = torch.constant.bool true
  %none = torch.constant.none
  %axes = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  // expected-remark @below {{it rounds its statistics to bf16}}
  %square = torch.aten.square %x : !rows -> !rows
  %mean = torch.aten.mean.dim %square, %axes, %true, %none : !rows, !torch.list<int>, !torch.bool, !torch.none -> !per_row
  %rstd = torch.aten.rsqrt %mean : !per_row -> !per_row
  %y = torch.aten.mul.Tensor %rstd, %x : !per_row, !rows -> !rows
  return %y : !rows
}

// CHECK-LABEL: func @negative_another_axis
//   CHECK-NOT:   "norm.
func.func @negative_another_axis(%x: !rows) -> !rows {
  %zero = torch.constant.int 0
  %true = torch.constant.bool true
  %none = torch.constant.none
  %axes = torch.prim.ListConstruct %zero : (!torch.int) -> !torch.list<int>
  %square = torch.aten.square %x : !rows -> !rows
  // expected-remark @below {{it reduces axis 0 of a rank-2 tensor, not the last}}
  %mean = torch.aten.mean.dim %square, %axes, %true, %none : !rows, !torch.list<int>, !torch.bool, !torch.none -> !per_column
  %rstd = torch.aten.rsqrt %mean : !per_column -> !per_column
  %y = torch.aten.mul.Tensor %x, %rstd : !rows, !per_column -> !rows
  return %y : !rows
}

// CHECK-LABEL: func @negative_intermediate_with_another_user
//   CHECK-NOT:   "norm.
func.func @negative_intermediate_with_another_user(%x: !rows) -> (!rows, !rows) {
  %one = torch.constant.int 1
  %true = torch.constant.bool true
  %none = torch.constant.none
  %axes = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  // expected-remark @below {{an intermediate value has another user, torch.aten.tanh}}
  %square = torch.aten.square %x : !rows -> !rows
  %mean = torch.aten.mean.dim %square, %axes, %true, %none : !rows, !torch.list<int>, !torch.bool, !torch.none -> !per_row
  %rstd = torch.aten.rsqrt %mean : !per_row -> !per_row
  %y = torch.aten.mul.Tensor %x, %rstd : !rows, !per_row -> !rows
  %other = torch.aten.tanh %square : !rows -> !rows
  return %y, %other : !rows, !rows
}

!one = !torch.vtensor<[1,1],f32>
!two = !torch.vtensor<[2],f32>
!both = !torch.vtensor<[1,2],f32>

// CHECK-LABEL: func @negative_broadcast_is_no_weight
//       CHECK:   %[[Y:.+]] = "norm.layernorm"(%{{[^,]+}}) {
//       CHECK:   %[[BACK:.+]] = torch_c.from_builtin_tensor %[[Y]]
//       CHECK:   torch.aten.mul.Tensor %[[BACK]], {{.*}} -> !torch.vtensor<[1,2],f32>
func.func @negative_broadcast_is_no_weight(%x: !one, %factor: !two) -> !both {
  %one = torch.constant.int 1
  %eps = torch.constant.float 0.25
  %true = torch.constant.bool true
  %none = torch.constant.none
  %row = torch.prim.ListConstruct %one : (!torch.int) -> !torch.list<int>
  %y = torch.aten.layer_norm %x, %row, %none, %none, %eps, %true
      : !one, !torch.list<int>, !torch.none, !torch.none, !torch.float, !torch.bool -> !one
  // expected-remark @below {{a factor of shape 2 is no weight for rows of shape 1x1}}
  %product = torch.aten.mul.Tensor %y, %factor : !one, !two -> !both
  return %product : !both
}
