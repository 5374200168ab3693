// DEFINE: %{vector} = --norm-fuse --norm-decompose --norm-schedule=target=gfx942 --norm-to-vector
// RUN: norm-opt %s --norm-fuse --norm-decompose | FileCheck %s --check-prefix=ROWS
// RUN: norm-opt %s %{vector} -o %t
// RUN: FileCheck %s --check-prefix=VECTOR < %t
// RUN: norm-opt %t --norm-to-gpu | FileCheck %s --check-prefix=GPU
// RUN: %fails norm-opt %s --norm-fuse --norm-schedule 2>&1 | FileCheck %s --check-prefix=EARLY

// ROWS: norm.kind = "linear"
// ROWS: %[[SUMS:.*]] = "norm.linear"(%{{[^,]*}}, %{{[^,]*}}) {{.*}} -> tensor<1x32xf32>
// ROWS: %[[BIASED:.*]] = arith.addf %[[SUMS]]
// ROWS: arith.truncf %[[BIASED]]

// The first tile of the weight is asked for before the row is reduced.
// VECTOR: depth_waves = 8
// VECTOR: vector.gather {{.*}}norm.early{{.*}}norm.streams{{.*}} into vector<16x128xbf16>
// VECTOR: vector.multi_reduction <add>
// VECTOR: gpu.barrier
// VECTOR: math.rsqrt
// VECTOR: vector.contract {{.*}} vector<16x128xbf16>, vector<16x128xbf16> into vector<16x16xf32>

// GPU: gpu.dynamic_shared_memory
// GPU-COUNT-8: amdgpu.mfma
// GPU-NOT: vector.contract

// EARLY: run --norm-decompose first
!x = tensor<1x1024xbf16>
func.func @f(%x: !x, %w: tensor<32x1024xbf16>, %b: tensor<32xbf16>) -> tensor<1x32xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0e-6 : f32} : (!x) -> !x
  %z = "norm.linear"(%y, %w, %b) : (!x, tensor<32x1024xbf16>, tensor<32xbf16>) -> tensor<1x32xbf16>
  return %z : tensor<1x32xbf16>
}
