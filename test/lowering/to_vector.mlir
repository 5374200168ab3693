// RUN: norm-opt %s --norm-fuse --norm-decompose --norm-merge-reductions --norm-schedule=target=gfx942 --norm-to-vector | FileCheck %s
// RUN: %fails norm-opt %s --norm-fuse --norm-decompose --norm-to-vector 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: error: --norm-to-vector needs a schedule; run --norm-schedule first

// CHECK: func.func private @resident_kernel(tensor<?x4096xf16>) -> tensor<?x4096xf16> attributes {norm.kernel}
// CHECK: module @kernels attributes {norm.target = "gfx942"}

// CHECK-LABEL: func.func @resident_kernel
// CHECK-SAME: (%[[X:.*]]: memref<f16>, %{{.*}}: memref<f16>, %[[ROWS:.*]]: index, %[[STRIDE:.*]]: index, %{{.*}}: index)
// CHECK: scf.for %[[ROW:.*]] = %{{.*}} to %[[ROWS]]
// CHECK: arith.muli %[[ROW]], %[[STRIDE]] : index
// CHECK: %[[VIEW:.*]] = memref.reinterpret_cast %[[X]]
// CHECK-COUNT-4: vector.load %[[VIEW]]{{.*}}alignment = 16{{.*}} vector<1024xf16>
// CHECK-NOT: {{load|scf.for}}
// CHECK: vector.reduction <add>
// CHECK-NOT: load
// CHECK-COUNT-4: vector.store
func.func @resident(%x: tensor<?x4096xf16>) -> tensor<?x4096xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x4096xf16>) -> tensor<?x4096xf16>
  return %y : tensor<?x4096xf16>
}

// One pass gathers the mean, the variance, and the bits that show a constant row. The sum is stored only by
// the last, so it may alias x.
// CHECK-LABEL: func.func @looped_kernel
// CHECK: scf.for
// CHECK: scf.for {{.*}} -> (vector<4096xf32>, vector<4096xf32>, vector<4096xf32>, vector<4096xf32>, vector<4096xf32>)
// CHECK-NOT: {{store|scf.for}}
// CHECK: vector.reduction <add>
// CHECK-NOT: scf.for
// CHECK: vector.reduction <add>
// CHECK: scf.for
// CHECK: vector.store
// CHECK-NOT: scf.for
!long = tensor<?x65536xf32>
func.func @looped(%x: !long, %r: !long) -> (!long, !long) {
  %sum = "norm.fused_add"(%x, %r) : (!long, !long) -> !long
  %y = "norm.layernorm"(%sum) {eps = 1.0 : f32} : (!long) -> !long
  return %y, %sum : !long, !long
}

// CHECK-LABEL: func.func @ragged_kernel
// CHECK: %[[MASK:.*]] = vector.create_mask
// CHECK: vector.maskedload {{.*}} %[[MASK]], {{.*}}alignment = 2
// CHECK: arith.select %[[MASK]]
// CHECK: arith.truncf {{.*}}norm.short_nan
// CHECK: vector.maskedstore {{.*}} %[[MASK]]
func.func @ragged(%x: tensor<?x61xbf16>) -> tensor<?x61xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x61xbf16>) -> tensor<?x61xbf16>
  return %y : tensor<?x61xbf16>
}

// CHECK-LABEL: func.func @negative_long_nan_kernel
// CHECK-NOT: norm.short_nan
func.func @negative_long_nan(%x: tensor<?x8xbf16>, %w: tensor<8xf32>) -> tensor<?x8xbf16> {
  %y = "norm.rmsnorm"(%x, %w) {eps = 1.0 : f32} : (tensor<?x8xbf16>, tensor<8xf32>) -> tensor<?x8xbf16>
  return %y : tensor<?x8xbf16>
}
