// RUN: norm-opt %s --norm-raise | FileCheck %s

!rows = !torch.vtensor<[4,8],bf16>
!scalar = !torch.vtensor<[],f32>

// CHECK-LABEL: func @the_cpu_rounds_a_term
//       CHECK:   arith.constant 2.216800e-01 : bf16
//       CHECK:   arith.addf {{.*}} : tensor<4x8xbf16>
//       CHECK:   "norm.rmsnorm"
func.func @the_cpu_rounds_a_term(%x: !rows) -> !rows {
  %none = torch.constant.none
  %one = torch.constant.int 1
  %size = torch.constant.int 8
  %row = torch.prim.ListConstruct %size : (!torch.int) -> !torch.list<int>
  %number = torch.constant.float 0.2217
  %sum = torch.aten.add.Scalar %x, %number, %one {norm.device = "cpu"} : !rows, !torch.float, !torch.int -> !rows
  %y = torch.aten.rms_norm %sum, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  return %y : !rows
}

// CHECK-LABEL: func @a_gpu_multiplies_by_the_reciprocal
//       CHECK:   arith.constant 3.33333325 : f32
//       CHECK:   arith.mulf {{.*}} : tensor<4x8xf32>
//       CHECK:   "norm.rmsnorm"
func.func @a_gpu_multiplies_by_the_reciprocal(%x: !rows) -> !rows {
  %none = torch.constant.none
  %size = torch.constant.int 8
  %row = torch.prim.ListConstruct %size : (!torch.int) -> !torch.list<int>
  %number = torch.constant.float 0.3
  %quotient = torch.aten.div.Scalar %x, %number {norm.device = "cuda"} : !rows, !torch.float -> !rows
  %y = torch.aten.rms_norm %quotient, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  return %y : !rows
}

// CHECK-LABEL: func @a_gpu_rounds_its_own_scalar_and_keeps_the_hosts
//       CHECK:   arith.truncf {{.*}} : tensor<f32> to tensor<bf16>
//       CHECK:   arith.mulf {{.*}} : tensor<4x8xbf16>
//       CHECK:   arith.divf {{.*}} : tensor<f32>
//       CHECK:   arith.mulf {{.*}} : tensor<4x8xf32>
//       CHECK:   "norm.rmsnorm"
func.func @a_gpu_rounds_its_own_scalar_and_keeps_the_hosts(%x: !rows, %own: !scalar, %hosts: !scalar) -> !rows {
  %none = torch.constant.none
  %size = torch.constant.int 8
  %row = torch.prim.ListConstruct %size : (!torch.int) -> !torch.list<int>
  %product = torch.aten.mul.Tensor %x, %own {norm.device = "cuda"} : !rows, !scalar -> !rows
  %quotient = torch.aten.div.Tensor %product, %hosts {norm.device = "cuda", norm.host_operand = 1}
      : !rows, !scalar -> !rows
  %y = torch.aten.rms_norm %quotient, %row, %none, %none : !rows, !torch.list<int>, !torch.none, !torch.none -> !rows
  return %y : !rows
}
