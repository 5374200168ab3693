// RUN: norm-opt %s --norm-raise | FileCheck %s

!rows = !torch.vtensor<[?,64],bf16>
!wide = !torch.vtensor<[?,64],f32>
!square = !torch.vtensor<[64,64],bf16>
!codes = !torch.vtensor<[?,64],f8E4M3FN>

// SiLU rounds once, the product rounds again, and the scalar keeps its f32 value.
// CHECK-LABEL: func @gate
//       CHECK:   %[[Y:.+]] = "norm.rmsnorm"
//       CHECK:   math.exp {{.*}} : tensor<?x64xf32>
//   CHECK-NOT:   arith.truncf
//       CHECK:   %[[SILU:.+]] = arith.divf {{.*}} : tensor<?x64xf32>
//       CHECK:   %[[GATE:.+]] = arith.truncf %[[SILU]]
//       CHECK:   arith.mulf %[[Y]], %[[GATE]] : tensor<?x64xbf16>
//       CHECK:   arith.constant 2.2{{0*}}e-01 : f32
//       CHECK:   %[[SCALED:.+]] = arith.mulf {{.*}} : tensor<?x64xf32>
//       CHECK:   arith.truncf %[[SCALED]]
//   CHECK-NOT:   torch.aten
func.func @gate(%x: !rows, %z: !rows, %n: !torch.int) -> !rows {
  %none = torch.constant.none
  %alpha = torch.constant.float 0.22
  %row = torch.prim.ListConstruct %n : (!torch.int) -> !torch.list<int>
  %y = torch.aten.rms_norm %x, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  %gate = torch.aten.silu %z : !rows -> !rows
  %gated = torch.aten.mul.Tensor %y, %gate : !rows, !rows -> !rows
  %scaled = torch.aten.mul.Scalar %gated, %alpha : !rows, !torch.float -> !rows
  return %scaled : !rows
}

// CHECK-LABEL: func @fp8_with_no_norm
//       CHECK:   %[[H:.+]] = arith.mulf
//       CHECK:   "norm.quant_static"(%[[H]], {{.*}} -> tensor<?x64xf8E4M3FN>
func.func @fp8_with_no_norm(%x: !wide, %z: !wide) -> !codes {
  %scale = torch.constant.float 0.5
  %least = torch.constant.float -448.0
  %greatest = torch.constant.float 448.0
  %fp8 = torch.constant.int 24
  %h = torch.aten.mul.Tensor %x, %z : !wide, !wide -> !wide
  %scaled = torch.aten.div.Scalar %h, %scale : !wide, !torch.float -> !wide
  %clamped = torch.aten.clamp %scaled, %least, %greatest : !wide, !torch.float, !torch.float -> !wide
  %q = torch.prims.convert_element_type %clamped, %fp8 : !wide, !torch.int -> !codes
  return %q : !codes
}

// CHECK-LABEL: func @negative_operand_from_the_result
//       CHECK:   "norm.rmsnorm"
//   CHECK-NOT:   arith.mulf
//       CHECK:   torch.aten.mul.Tensor
func.func @negative_operand_from_the_result(%x: !rows, %matrix: !square, %n: !torch.int) -> !rows {
  %none = torch.constant.none
  %row = torch.prim.ListConstruct %n : (!torch.int) -> !torch.list<int>
  %y = torch.aten.rms_norm %x, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  %gate = torch.aten.mm %y, %matrix : !rows, !square -> !rows
  %gated = torch.aten.mul.Tensor %y, %gate : !rows, !rows -> !rows
  return %gated : !rows
}

// CHECK-LABEL: func @negative_no_site
//   CHECK-NOT:   arith.
//       CHECK:   return
func.func @negative_no_site(%x: !rows, %z: !rows) -> !rows {
  %gate = torch.aten.silu %z : !rows -> !rows
  %gated = torch.aten.mul.Tensor %x, %gate : !rows, !rows -> !rows
  return %gated : !rows
}
