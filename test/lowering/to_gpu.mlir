// DEFINE: %{front} = norm-opt %s --norm-fuse --norm-decompose --norm-merge-reductions
// RUN: %{front} --norm-schedule=target=gfx942 --norm-to-vector --norm-to-gpu | FileCheck %s
// RUN: %fails %{front} --norm-to-gpu 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: %fails %{front} --norm-schedule=target=cpu --norm-to-vector --norm-to-gpu 2>&1 | FileCheck %s --check-prefix=CPU
// RUN: %fails %{front} --norm-lower --norm-to-gpu 2>&1 | FileCheck %s --check-prefix=LATE
// EARLY: error: --norm-to-gpu needs the output of --norm-to-vector
// CPU: error: --norm-to-gpu does not apply to kernels scheduled for cpu
// LATE: error: {{.*}} these are lowered further

// CHECK: gpu.module @kernels attributes {norm.target = "gfx942"}

// Both reductions cross the workgroup behind one barrier, and one thread stores the scale.
// CHECK-LABEL: gpu.func @wide_kernel
// CHECK-SAME: known_block_size = array<i32: 256, 1, 1>
// CHECK-COUNT-4: vector.load {{.*}} vector<8xbf16>
// CHECK: math.fma {{.*}} : vector<2xf32>
// CHECK: gpu.subgroup_reduce {{ *}}add {{.*}} cluster(size = 64)
// CHECK: gpu.subgroup_reduce {{ *}}maxui {{.*}} cluster(size = 64)
// CHECK: gpu.barrier
// CHECK-NOT: gpu.barrier
// CHECK: scf.if
// CHECK-NEXT: memref.store {{.*}}global
func.func @wide(%x: tensor<?x8192xbf16>) -> (tensor<?x8192xi8>, tensor<?x1xf32>) {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8192xbf16>) -> tensor<?x8192xf32>
  %q, %scale = "norm.quant"(%y) : (tensor<?x8192xf32>) -> (tensor<?x8192xi8>, tensor<?x1xf32>)
  return %q, %scale : tensor<?x8192xi8>, tensor<?x1xf32>
}

// CHECK-LABEL: gpu.func @negative_short_rows_need_no_barrier_kernel
// CHECK-NOT: workgroup
// CHECK: %[[INSIDE:.*]] = arith.cmpi slt, %{{.*}}, %arg2
// CHECK: scf.if %[[INSIDE]]
// CHECK: gpu.subgroup_reduce {{ *}}add {{.*}} cluster(size = 8)
// CHECK-NOT: gpu.barrier
func.func @negative_short_rows_need_no_barrier(%x: tensor<?x128xf16>) -> tensor<?x128xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x128xf16>) -> tensor<?x128xf16>
  return %y : tensor<?x128xf16>
}

// CHECK-LABEL: gpu.func @negative_whole_vectors_need_no_mask_kernel
// CHECK-NOT: masked
func.func @negative_whole_vectors_need_no_mask(%x: tensor<?x2000xf16>) -> tensor<?x2000xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x2000xf16>) -> tensor<?x2000xf16>
  return %y : tensor<?x2000xf16>
}

// CHECK-LABEL: gpu.func @any_length_kernel
// CHECK: scf.if {{.*}} -> (vector<8xf16>)
// CHECK-NEXT: vector.load
// CHECK: else
// CHECK-NEXT: vector.maskedload
func.func @any_length(%x: tensor<?x?xf16>) -> tensor<?x?xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}
