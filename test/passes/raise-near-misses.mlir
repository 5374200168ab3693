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

!any = !torch.vtensor<[?,?],f32>
!statistic = !torch.vtensor<[?,1],f32>
!ints = !torch.list<int>

// CHECK-LABEL: func @negative_arguments_that_are_no_constants
//   CHECK-NOT:   "norm.
func.func @negative_arguments_that_are_no_constants(%x: !any, %row: !ints, %eps: !torch.float) -> (!any, !one) {
  %none = torch.constant.none
  // expected-remark @below {{its normalized_shape is not a list of a known length}}
  %y:3 = torch.aten.native_layer_norm %x, %row, %none, %none, %eps
      : !any, !ints, !torch.none, !torch.none, !torch.float -> !any, !statistic, !statistic
  %size = torch.constant.int 1
  %known = torch.prim.ListConstruct %size : (!torch.int) -> !ints
  %single = torch.vtensor.literal(dense<1.0> : tensor<1x1xf32>) : !one
  // expected-remark @below {{its epsilon is not a constant}}
  %z:3 = torch.aten.native_layer_norm %single, %known, %none, %none, %eps
      : !one, !ints, !torch.none, !torch.none, !torch.float -> !one, !one, !one
  return %y#0, %z#0 : !any, !one
}

// CHECK-LABEL: func @negative_unknown_rank
//   CHECK-NOT:   "norm.
func.func @negative_unknown_rank(%x: !torch.vtensor, %row: !ints, %eps: !torch.float) -> !torch.vtensor {
  %none = torch.constant.none
  // expected-remark @below {{a tensor's rank or element type is unknown}}
  %y = torch.aten.rms_norm %x, %row, %none, %eps : !torch.vtensor, !ints, !torch.none, !torch.float -> !torch.vtensor
  return %y : !torch.vtensor
}

// CHECK-LABEL: func @negative_onnx
//   CHECK-NOT:   "norm.
func.func @negative_onnx(%x: !both, %weight: !two) -> !both {
  // expected-remark @below {{run norm-opt --convert-torch-onnx-to-torch first}}
  %y = torch.operator "onnx.LayerNormalization"(%x, %weight) : (!both, !two) -> !both
  return %y : !both
}
