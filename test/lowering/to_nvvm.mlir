// RUN: norm-opt %s --norm-lower=target=sm_90 | FileCheck %s --implicit-check-not=__nv_
// RUN: %fails norm-opt %s --norm-fuse --norm-decompose --norm-split-sums --norm-schedule --norm-to-vector --norm-to-gpu --norm-to-nvvm 2>&1 | FileCheck %s --check-prefix=AMD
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

// CHECK-LABEL: llvm.func @long_kernel
// CHECK: llvm.inline_asm {{.*}}prefetch.global.L2
func.func @long(%x: tensor<?x8192xbf16>) -> tensor<?x8192xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8192xbf16>) -> tensor<?x8192xbf16>
  return %y : tensor<?x8192xbf16>
}

// Four rows share a warp and may leave the loop apart, so each shuffle names only its own row's lanes.
// CHECK-LABEL: llvm.func @backward_kernel_rows
// CHECK: llvm.nvvm.read.ptx.sreg.laneid
// CHECK-COUNT-3: llvm.nvvm.shfl.sync.bfly.f32
!t = tensor<?x64xbf16>
func.func @backward(%dy: !t, %x: !t, %rstd: tensor<?x1xf32>, %w: tensor<64xf32>) -> (!t, tensor<64xf32>) {
  %r:2 = "norm.rmsnorm_backward"(%dy, %x, %rstd, %w) : (!t, !t, tensor<?x1xf32>, tensor<64xf32>) -> (!t, tensor<64xf32>)
  return %r#0, %r#1 : !t, tensor<64xf32>
}
