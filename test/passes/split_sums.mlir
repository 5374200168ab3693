// DEFINE: %{front} = norm-opt %s --norm-fuse --norm-decompose
// RUN: %{front} | FileCheck %s --check-prefix=WHOLE
// RUN: %{front} --norm-split-sums | norm-opt --norm-split-sums | FileCheck %s
// RUN: %{front} --norm-split-sums --norm-schedule --norm-to-vector | norm-opt --norm-to-gpu | FileCheck %s --check-prefix=GPU --implicit-check-not=atomic
// RUN: %fails %{front} --norm-schedule 2>&1 | FileCheck %s --check-prefix=UNSPLIT
// UNSPLIT: error: --norm-schedule needs partial sums here; run --norm-split-sums first

!t = tensor<?x4096xbf16>
!row = tensor<?x1xf32>
!w = tensor<4096xbf16>

// WHOLE-COUNT-2: "norm.sum_rows"({{.*}}) -> tensor<4096xf32>

// CHECK-LABEL: func.func private @f_kernel_rows
// CHECK-COUNT-2: "norm.sum_rows"({{.*}}) -> tensor<4096x?xf32, "partial_sums">
// CHECK-LABEL: func.func private @f_kernel_sums
// CHECK: %[[SUM:.*]] = "norm.reduce"(%arg0) {kind = "sum"}
// CHECK: arith.truncf %[[SUM]]
// CHECK-LABEL: func.func private @f_kernel(
// CHECK-NOT: norm.kernel
// CHECK: %[[ROWS:.*]]:3 = call @f_kernel_rows
// CHECK: %[[SUMS:.*]]:2 = call @f_kernel_sums(%[[ROWS]]#1, %[[ROWS]]#2)
// CHECK: return %[[ROWS]]#0, %[[SUMS]]#0, %[[SUMS]]#1

// The loop carries two sums and the next row, whose loads go out before this row's barriers.
// GPU-LABEL: gpu.func @f_kernel_rows
// GPU: scf.for {{.*}} -> (vector<8xf32>, vector<8xf32>, vector<8xbf16>, vector<8xbf16>, f32, f32)
// GPU-COUNT-2: vector.load {{.*}}xbf16>
// GPU-COUNT-2: gpu.barrier
// GPU: vector.store {{.*}}xbf16>
// GPU: scf.yield
// GPU-COUNT-2: vector.store {{.*}}xf32>
func.func @f(%dy: !t, %x: !t, %mean: !row, %rstd: !row, %w: !w) -> (!t, !w, !w) {
  %r:3 = "norm.layernorm_backward"(%dy, %x, %mean, %rstd, %w) : (!t, !t, !row, !row, !w) -> (!t, !w, !w)
  return %r#0, %r#1, %r#2 : !t, !w, !w
}
