// DEFINE: %{chip} = sm_90
// DEFINE: %{lower} = sed s/CHIP/%{chip}/ %s | norm-opt --split-input-file --verify-diagnostics --norm-to-nvvm \
// DEFINE:   | FileCheck %s --implicit-check-not=__nv_

// RUN: %{lower} --check-prefixes=CHECK,FP8
// REDEFINE: %{chip} = sm_80
// RUN: %{lower} --check-prefixes=CHECK,NO-FP8

// A format that the chip cannot convert to is rounded by a float add.

#schedule = {target = "CHIP", row_length = 128, rows_per_block = 2, threads_per_row = 32, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}

gpu.module @kernels attributes {norm.target = "CHIP"} {
  // CHECK-LABEL: llvm.func @whole_wave(
  // CHECK-SAME: nvvm.kernel
  // CHECK-COUNT-5: nvvm.shfl.sync {{ *}}bfly
  // CHECK-NOT: shfl
  gpu.func @whole_wave(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = gpu.subgroup_reduce add %v : (f32) -> f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @four_lanes(
  // CHECK-COUNT-2: nvvm.shfl.sync {{ *}}bfly
  // CHECK-NOT: shfl
  gpu.func @four_lanes(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = gpu.subgroup_reduce add %v cluster(size = 4) : (f32) -> f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @integer_maximum(
  // CHECK-NOT: shfl
  // CHECK: "llvm.nvvm.redux.sync.umax"
  gpu.func @integer_maximum(%x: memref<64xi32>, %y: memref<64xi32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xi32>
    %r = gpu.subgroup_reduce maxui %v : (i32) -> i32
    memref.store %r, %y[%i] : memref<64xi32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @streams(
  // CHECK: "ld.global.cs.v4.b32
  // CHECK: "st.global.cs.v4.b32
  gpu.func @streams(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] {alignment = 16, nontemporal = true} : memref<64xf32>, vector<4xf32>
    vector.store %v, %y[%i] {alignment = 16, nontemporal = true} : memref<64xf32>, vector<4xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @negative_misaligned_streams(
  // CHECK-NOT: inline_asm
  gpu.func @negative_misaligned_streams(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] {alignment = 4, nontemporal = true} : memref<64xf32>, vector<4xf32>
    vector.store %v, %y[%i] {alignment = 4, nontemporal = true} : memref<64xf32>, vector<4xf32>
    gpu.return
  }

  // An fma both scales and rounds.
  // CHECK-LABEL: llvm.func @int8(
  // CHECK-NOT: {{fptosi|roundeven}}
  // CHECK: "llvm.fma"
  // CHECK-COUNT-3: "prmt.b32
  gpu.func @int8(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %scaled = arith.mulf %v, %v : vector<4xf32>
    %whole = math.roundeven %scaled : vector<4xf32>
    %codes = arith.fptosi %whole : vector<4xf32> to vector<4xi8>
    vector.store %codes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e4m3(
  // FP8-COUNT-2: "llvm.nvvm.ff.to.e4m3x2.rn"
  // NO-FP8-NOT: ff.to
  // NO-FP8: llvm.fadd
  gpu.func @e4m3(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FN>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e5m2(
  // FP8-COUNT-2: "llvm.nvvm.ff.to.e5m2x2.rn"
  // NO-FP8-NOT: ff.to
  // NO-FP8: llvm.fadd
  gpu.func @e5m2(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e4m3fnuz(
  // CHECK-NOT: ff.to
  // CHECK: llvm.fadd
  gpu.func @e4m3fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e5m2fnuz(
  // CHECK-NOT: ff.to
  // CHECK: llvm.fadd
  gpu.func @e5m2fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @fp4(
  // CHECK-NOT: ff.to
  // CHECK: llvm.fadd
  // CHECK: llvm.store {{.*}} vector<4xi8>
  gpu.func @fp4(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<8xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<8xf32> to vector<8xf4E2M1FN>
    %bytes = vector.bitcast %codes : vector<8xf4E2M1FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @from_e4m3(
  // FP8-COUNT-2: "llvm.nvvm.e4m3x2.to.f16x2.rn"
  // NO-FP8-NOT: e4m3x2
  // CHECK: llvm.fpext {{.*}} vector<4xf16>
  gpu.func @from_e4m3(%x: memref<64xi8>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xi8>, vector<4xi8>
    %codes = arith.bitcast %v : vector<4xi8> to vector<4xf8E4M3FN>
    %wide = arith.extf %codes : vector<4xf8E4M3FN> to vector<4xf32>
    vector.store %wide, %y[%i] : memref<64xf32>, vector<4xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @bf16(
  // CHECK: llvm.fptrunc {{.*}} to vector<4xbf16>
  gpu.func @bf16(%x: memref<64xf32>, %y: memref<64xbf16>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %r = arith.truncf %v : vector<4xf32> to vector<4xbf16>
    vector.store %r, %y[%i] : memref<64xbf16>, vector<4xbf16>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @fast_root(
  // CHECK: "llvm.nvvm.rsqrt.approx.ftz.f"
  gpu.func @fast_root(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = math.rsqrt %v {norm.normal} : f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @negative_subnormal_root(
  // CHECK-NOT: approx
  // CHECK: "llvm.sqrt"
  // CHECK: llvm.fdiv
  gpu.func @negative_subnormal_root(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = math.rsqrt %v : f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @silu(
  // CHECK: "llvm.nvvm.ex2.approx.ftz.f32"
  // CHECK: "llvm.nvvm.rcp.approx.ftz.f"
  // CHECK-NOT: llvm.fdiv
  gpu.func @silu(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %one = arith.constant 1.0 : f32
    %minus = arith.negf %v : f32
    %power = math.exp %minus : f32
    %sum = arith.addf %power, %one : f32
    %r = arith.divf %v, %sum : f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // These are polynomials, and call no library.
  // CHECK-LABEL: llvm.func @elementary(
  // CHECK: "llvm.fma"
  // CHECK-NOT: {{llvm.call |intr.exp|intr.log|tanh|erf}}
  gpu.func @elementary(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %a = math.exp %v : vector<4xf32>
    %b = math.log %a : vector<4xf32>
    %c = math.tanh %b : vector<4xf32>
    %r = math.erf %c : vector<4xf32>
    vector.store %r, %y[%i] : memref<64xf32>, vector<4xf32>
    gpu.return
  }
}

// -----

#schedule = {target = "CHIP", row_length = 128, rows_per_block = 2, threads_per_row = 32, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
gpu.module @kernels attributes {norm.target = "CHIP"} {
  gpu.func @negative_reduction(%v: f32, %y: memref<f32>) kernel attributes {norm.schedule = #schedule} {
    // expected-error@+1 {{across at most 32 adjacent lanes}}
    %r = gpu.subgroup_reduce add %v cluster(size = 64) : (f32) -> f32
    memref.store %r, %y[] : memref<f32>
    gpu.return
  }
}
