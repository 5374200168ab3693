// DEFINE: %{target} = gfx942
// DEFINE: %{vector} = norm-opt %s --norm-fuse --norm-split-sums --norm-schedule=target=%{target} --norm-to-vector
// DEFINE: %{gpu} = %{vector} | norm-opt --norm-to-gpu | tee %t | FileCheck %s --implicit-check-not=vector.contract

// RUN: %{vector} | FileCheck %s --check-prefix=VECTOR
// RUN: %{gpu} --check-prefix=MFMA
// RUN: norm-opt %t --norm-to-rocdl | FileCheck %s --check-prefix=GFX942

// REDEFINE: %{target} = gfx950
// RUN: %{gpu} --check-prefix=TRANSPOSING
// RUN: norm-opt %t --norm-to-rocdl | FileCheck %s --check-prefix=GFX950

// REDEFINE: %{target} = gfx1201
// RUN: %{gpu} --check-prefix=WMMA
// RUN: norm-opt %t --norm-to-rocdl | FileCheck %s --check-prefix=GFX1201

// REDEFINE: %{target} = sm_80
// RUN: %{gpu} --check-prefix=MMA
// RUN: norm-opt %t --norm-to-nvvm | FileCheck %s --check-prefix=SM80

// REDEFINE: %{target} = cpu
// RUN: %{vector} | FileCheck %s --check-prefix=CPU
// RUN: %{vector} | norm-opt --norm-to-llvm | FileCheck %s --check-prefix=LLVM --implicit-check-not=vector.

// A wave holds 16 rows. The loop over keys carries their sums, and the probabilities are rounded to v's type.
// VECTOR-LABEL: func.func @f_kernel_splits(%arg0: memref<bf16>
// VECTOR: scf.for {{.*}} -> (vector<16x32xf32>, vector<16x1xf32>, vector<16x1xf32>
// VECTOR: vector.contract {{.*}} : vector<16x32xbf16>, vector<64x32xbf16> into vector<16x64xf32>
// VECTOR: math.exp2 {{.*}} : vector<16x64xf32>
// VECTOR: %[[P:[0-9]+]] = arith.truncf {{.*}} to vector<16x64xbf16>
// VECTOR: vector.contract {{.*}} %[[P]], {{.*}} : vector<16x64xbf16>, vector<64x32xbf16> into vector<16x32xf32>
// VECTOR-LABEL: func.func @f_kernel_merge(
// VECTOR: math.exp2

// MFMA-COUNT-16: amdgpu.mfma 16x16x16
// GFX942-COUNT-16: rocdl.mfma.f32.16x16x16bf16.1k

// TRANSPOSING-DAG: amdgpu.mfma 16x16x32
// TRANSPOSING-DAG: amdgpu.transpose_load
// GFX950-DAG: rocdl.mfma.f32.16x16x32.bf16
// GFX950-DAG: rocdl.ds.read.tr16.b64

// WMMA-COUNT-16: amdgpu.wmma 16x16x16
// GFX1201-COUNT-16: rocdl.wmma.f32.16x16x16.bf16

// MMA: nvgpu.device_async_copy
// MMA: nvgpu.device_async_wait
// MMA: nvgpu.mma.sync
// MMA: nvgpu.ldmatrix {{.*}} transpose = true
// SM80: nvvm.cp.async.wait.group
// SM80-COUNT-32: nvvm.mma.sync

// CPU: vector.contract {{.*}} : vector<4x32xbf16>, vector<16x32xbf16> into vector<4x16xf32>
// LLVM-LABEL: llvm.func @f_kernel_splits(
// LLVM: llvm.intr.{{fma|fmuladd}}

!q = tensor<?x16x4x32xbf16>
!k = tensor<?x?x1x32xbf16>

func.func @f(%q: !q, %k: !k, %v: !k) -> !q {
  %out = "norm.attention"(%q, %k, %v) {causal} : (!q, !k, !k) -> !q
  return %out : !q
}
