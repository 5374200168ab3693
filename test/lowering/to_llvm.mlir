// RUN: norm-opt %s --norm-lower=target=cpu | FileCheck %s
// RUN: %fails norm-opt %s --norm-fuse --norm-decompose --norm-schedule --norm-to-vector --norm-to-llvm 2>&1 | FileCheck %s --check-prefix=AMD
// AMD: error: --norm-to-llvm does not apply to kernels scheduled for gfx942

// CHECK-LABEL: llvm.func @f_kernel(%{{.*}}: !llvm.ptr, %{{.*}}: !llvm.ptr, %{{.*}}: i64, %{{.*}}: i64, %{{.*}}: i64)
// CHECK: llvm.load {{.*}} -> vector<{{16|32|64}}xi16>
// CHECK-NOT: bf16
func.func @f(%x: tensor<?x4096xbf16>) -> tensor<?x4096xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x4096xbf16>) -> tensor<?x4096xbf16>
  return %y : tensor<?x4096xbf16>
}
