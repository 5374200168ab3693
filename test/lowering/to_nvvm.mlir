// RUN: norm-opt %s --norm-lower=target=sm_90 | FileCheck %s --implicit-check-not=__nv_
// RUN: %fails norm-opt %s --norm-fuse --norm-decompose --norm-schedule --norm-to-vector --norm-to-gpu --norm-to-nvvm 2>&1 | FileCheck %s --check-prefix=AMD
// AMD: error: --norm-to-nvvm does not apply to kernels scheduled for gfx942

// CHECK-LABEL: llvm.func @f_kernel
// CHECK-SAME: nvvm.kernel
// CHECK-COUNT-3: nvvm.shfl.sync {{ *}}bfly
// CHECK-NOT: {{shfl|barrier}}
// CHECK: llvm.nvvm.rsqrt.approx
func.func @f(%x: tensor<?x64xbf16>) -> tensor<?x64xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x64xbf16>) -> tensor<?x64xbf16>
  return %y : tensor<?x64xbf16>
}
