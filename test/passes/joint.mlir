// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-fuse | FileCheck %s
// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-fuse --norm-decompose --norm-schedule \
// RUN:   --norm-to-vector --norm-to-gpu | FileCheck %s --check-prefix=GPU
// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-lower | FileCheck %s --check-prefix=ENTRY

!q = tensor<?x8192xbf16>
!k = tensor<?x64xbf16>
!slots = tensor<?x1xi32>

// CHECK: func.func private @pair_kernel
// CHECK-SAME: norm.kind = "joint", norm.parts = [array<i32: 1, 1>, array<i32: 3, 1>]
// CHECK-NOT: func.func private
// CHECK: func.func @pair(
// CHECK-NEXT: %[[R:.*]]:2 = call @pair_kernel
// CHECK-NEXT: return %[[R]]#0, %[[R]]#1

// The long row sets the workgroup's size, and the short rows fill one of that size.
// GPU: gpu.func @pair_kernel__part0({{.*}}, %[[FIRST:[a-z0-9]+]]: index)
// GPU-SAME: known_block_size = array<i32: [[BLOCK:[0-9]+]], 1, 1>
// GPU: arith.subi %{{.*}}, %[[FIRST]]
// GPU: gpu.barrier
// GPU: gpu.func @pair_kernel__part1
// GPU-SAME: known_block_size = array<i32: [[BLOCK]], 1, 1>
// GPU-NOT: gpu.barrier
// GPU: vector.store {{.*}}norm.run{{.*}} vector<8xbf16>

// ENTRY: llvm.func @pair_kernel({{.*}}rocdl.kernel
// ENTRY-NEXT: llvm.call @pair_kernel__part0
// ENTRY-NEXT: llvm.call @pair_kernel__part1
// ENTRY: llvm.func internal @pair_kernel__part0
// ENTRY-NOT: rocdl.kernel
func.func @pair(%q: !q, %k: !k, %cache: !k, %slots: !slots) -> (!q, !k) attributes {norm.one_launch} {
  %a = "norm.rmsnorm"(%q) {eps = 1.0 : f32} : (!q) -> !q
  %b = "norm.store"(%k, %cache, %slots) : (!k, !k, !slots) -> !k
  return %a, %b : !q, !k
}

// -----

!t = tensor<?x64xbf16>
!slots = tensor<?x1xi32>

func.func @negative_dependent(%x: !t, %cache: !t, %slots: !slots) -> !t attributes {norm.one_launch} {
  %new = "norm.store"(%x, %cache, %slots) : (!t, !t, !slots) -> !t
  // expected-error @+1 {{cannot be one launch: this kernel reads the result of another}}
  %y = "norm.rmsnorm"(%new) {eps = 1.0 : f32} : (!t) -> !t
  return %y : !t
}

// -----

!t = tensor<?x64xbf16>

func.func @negative_foreign_op(%x: !t, %z: !t) -> (!t, !t) attributes {norm.one_launch} {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (!t) -> !t
  // expected-error @+1 {{cannot be one launch: 'math.exp' is in no kernel}}
  %e = math.exp %z : !t
  return %y, %e : !t, !t
}
