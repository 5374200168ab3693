// DEFINE: %{front} = norm-opt %s --norm-fuse --norm-decompose --norm-merge-reductions
// DEFINE: %{back} = --norm-to-vector --norm-to-gpu --norm-to-rocdl
// RUN: %{front} --norm-schedule=target=gfx942 %{back} | FileCheck %s --check-prefixes=CHECK,WAVE64,SOFT --implicit-check-not=ocml
// RUN: %{front} --norm-schedule=target=gfx950 %{back} | FileCheck %s --check-prefixes=CHECK,WAVE64,NATIVE
// RUN: %{front} --norm-schedule=target=gfx1201 %{back} | FileCheck %s --check-prefixes=CHECK,WAVE32,SOFT
// RUN: %fails %{front} --norm-schedule=target=sm_90 %{back} 2>&1 | FileCheck %s --check-prefix=NVIDIA
// RUN: %fails %{front} --norm-schedule --norm-to-vector --norm-to-rocdl 2>&1 | FileCheck %s --check-prefix=EARLY
// NVIDIA: error: --norm-to-rocdl does not apply to kernels scheduled for sm_90
// EARLY: error: --norm-to-rocdl needs the output of --norm-to-gpu

// CHECK-LABEL: llvm.func @wide_kernel(
// WAVE64-SAME: !llvm.ptr<1> {llvm.inreg}, {{.*}} i64 {llvm.inreg}) {{.*}}rocdl.kernel
// WAVE32-SAME: !llvm.ptr<1>, {{.*}} i64) {{.*}}rocdl.kernel
// CHECK-COUNT-4: rocdl.raw.ptr.buffer.load
// WAVE64-COUNT-6: rocdl.update.dpp
// WAVE64: rocdl.readlane
// WAVE32-COUNT-4: rocdl.update.dpp
// WAVE32: rocdl.permlanex16
// CHECK: llvm.amdgcn.rsq
// SOFT-NOT: bf16
// SOFT: llvm.amdgcn.perm
// NATIVE: llvm.fptrunc {{.*}} to vector<8xbf16>
func.func @wide(%x: tensor<?x8192xbf16>) -> tensor<?x8192xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8192xbf16>) -> tensor<?x8192xbf16>
  return %y : tensor<?x8192xbf16>
}

// The lanes of a wave are on different rows, so no one buffer descriptor serves them.
// CHECK-LABEL: llvm.func @negative_short_rows_kernel
// CHECK-NOT: {{buffer|fptosi}}
// CHECK: llvm.amdgcn.rcp
// CHECK-NOT: {{buffer|fptosi}}
func.func @negative_short_rows(%x: tensor<?x64xf16>) -> tensor<?x64xi8> {
  %q, %scale = "norm.quant"(%x) : (tensor<?x64xf16>) -> (tensor<?x64xi8>, tensor<?x1xf32>)
  return %q : tensor<?x64xi8>
}
