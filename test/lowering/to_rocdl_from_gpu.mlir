// DEFINE: %{chip} = gfx942
// DEFINE: %{lower} = sed s/CHIP/%{chip}/ %s | norm-opt --split-input-file --verify-diagnostics --norm-to-rocdl \
// DEFINE:   | FileCheck %s --implicit-check-not=ocml

// RUN: %{lower} --check-prefixes=CHECK,WAVE64,FNUZ,NO-OCP,NO-FP4,NO-BF16
// REDEFINE: %{chip} = gfx950
// RUN: %{lower} --check-prefixes=CHECK,WAVE64,NO-FNUZ,OCP,FP4,BF16
// REDEFINE: %{chip} = gfx1100
// RUN: %{lower} --check-prefixes=CHECK,WAVE32,NO-FNUZ,NO-OCP,NO-FP4,NO-BF16

// A format that the chip cannot convert to is rounded by a float add. The schedules fit either size of wave.

#schedule = {target = "CHIP", row_length = 128, rows_per_block = 2, threads_per_row = 32, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
#one_row = {target = "CHIP", row_length = 256, rows_per_block = 1, threads_per_row = 64, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
!row = memref<?xf32, strided<[1], offset: ?>>

gpu.module @kernels attributes {norm.target = "CHIP"} {
  // CHECK-LABEL: llvm.func @whole_wave(
  // WAVE64-COUNT-6: rocdl.update.dpp
  // WAVE64: rocdl.readlane
  // WAVE32-COUNT-4: rocdl.update.dpp
  // WAVE32: rocdl.permlanex16
  gpu.func @whole_wave(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = gpu.subgroup_reduce add %v : (f32) -> f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @four_lanes(
  // CHECK-COUNT-2: rocdl.update.dpp
  // CHECK-NOT: {{dpp|lane}}
  gpu.func @four_lanes(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = gpu.subgroup_reduce add %v cluster(size = 4) : (f32) -> f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // A row that the whole workgroup shares gets a buffer descriptor.
  // CHECK-LABEL: llvm.func @buffers(
  // CHECK: rocdl.make.buffer.rsrc
  // CHECK: rocdl.raw.ptr.buffer.load {{.*}} vector<4xi32>
  // CHECK: rocdl.raw.ptr.buffer.store
  gpu.func @buffers(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #one_row} {
    %length = arith.constant 128 : index
    %row = memref.reinterpret_cast %x to offset: [%i], sizes: [%length], strides: [1] : memref<64xf32> to !row
    %v = vector.load %row[%i] {alignment = 16} : !row, vector<4xf32>
    vector.store %v, %row[%length] {alignment = 16} : !row, vector<4xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @negative_several_rows(
  // CHECK-NOT: buffer
  gpu.func @negative_several_rows(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %length = arith.constant 128 : index
    %row = memref.reinterpret_cast %x to offset: [%i], sizes: [%length], strides: [1] : memref<64xf32> to !row
    %v = vector.load %row[%i] {alignment = 16} : !row, vector<4xf32>
    vector.store %v, %row[%length] {alignment = 16} : !row, vector<4xf32>
    gpu.return
  }

  // An fma both scales and rounds.
  // CHECK-LABEL: llvm.func @int8(
  // CHECK-NOT: {{fptosi|roundeven}}
  // CHECK: "llvm.fma"
  // CHECK-COUNT-3: "llvm.amdgcn.perm"
  gpu.func @int8(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %scaled = arith.mulf %v, %v : vector<4xf32>
    %whole = math.roundeven %scaled : vector<4xf32>
    %codes = arith.fptosi %whole : vector<4xf32> to vector<4xi8>
    vector.store %codes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e4m3(
  // OCP-COUNT-2: "llvm.amdgcn.cvt.pk.fp8.f32"
  // NO-OCP-NOT: cvt
  // NO-OCP: llvm.fadd
  gpu.func @e4m3(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FN>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e5m2(
  // OCP-COUNT-2: "llvm.amdgcn.cvt.pk.bf8.f32"
  // NO-OCP-NOT: cvt
  // NO-OCP: llvm.fadd
  gpu.func @e5m2(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e4m3fnuz(
  // FNUZ-COUNT-2: "llvm.amdgcn.cvt.pk.fp8.f32"
  // NO-FNUZ-NOT: cvt
  // NO-FNUZ: llvm.fadd
  gpu.func @e4m3fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @e5m2fnuz(
  // FNUZ-COUNT-2: "llvm.amdgcn.cvt.pk.bf8.f32"
  // NO-FNUZ-NOT: cvt
  // NO-FNUZ: llvm.fadd
  gpu.func @e5m2fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @fp4(
  // FP4-COUNT-4: "llvm.amdgcn.cvt.scalef32.pk.fp4.f32"
  // NO-FP4-NOT: cvt
  // NO-FP4: llvm.fadd
  gpu.func @fp4(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<8xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<8xf32> to vector<8xf4E2M1FN>
    %bytes = vector.bitcast %codes : vector<8xf4E2M1FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // Without norm.in_range, the values are clamped first.
  // CHECK-LABEL: llvm.func @out_of_range(
  // CHECK-DAG: -4.480000e+02
  // CHECK-DAG: llvm.intr.{{minimum|minnum}}
  gpu.func @out_of_range(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v : vector<4xf32> to vector<4xf8E4M3FN>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @from_e4m3(
  // OCP-COUNT-2: "llvm.amdgcn.cvt.pk.f32.fp8"
  // NO-OCP-NOT: cvt
  // NO-OCP: llvm.fpext {{.*}} vector<4xf16>
  gpu.func @from_e4m3(%x: memref<64xi8>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xi8>, vector<4xi8>
    %codes = arith.bitcast %v : vector<4xi8> to vector<4xf8E4M3FN>
    %wide = arith.extf %codes : vector<4xf8E4M3FN> to vector<4xf32>
    vector.store %wide, %y[%i] : memref<64xf32>, vector<4xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @from_e4m3fnuz(
  // FNUZ-COUNT-2: "llvm.amdgcn.cvt.pk.f32.fp8"
  // NO-FNUZ-NOT: cvt
  // NO-FNUZ: llvm.fpext {{.*}} vector<4xf16>
  gpu.func @from_e4m3fnuz(%x: memref<64xi8>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xi8>, vector<4xi8>
    %codes = arith.bitcast %v : vector<4xi8> to vector<4xf8E4M3FNUZ>
    %wide = arith.extf %codes : vector<4xf8E4M3FNUZ> to vector<4xf32>
    vector.store %wide, %y[%i] : memref<64xf32>, vector<4xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @bf16(
  // BF16: llvm.fptrunc {{.*}} to vector<4xbf16>
  // NO-BF16-NOT: fptrunc
  // NO-BF16-COUNT-2: "llvm.amdgcn.perm"
  gpu.func @bf16(%x: memref<64xf32>, %y: memref<64xbf16>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %r = arith.truncf %v : vector<4xf32> to vector<4xbf16>
    vector.store %r, %y[%i] : memref<64xbf16>, vector<4xbf16>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @f16(
  // CHECK: llvm.fptrunc {{.*}} to vector<4xf16>
  gpu.func @f16(%x: memref<64xf32>, %y: memref<64xf16>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %r = arith.truncf %v : vector<4xf32> to vector<4xf16>
    vector.store %r, %y[%i] : memref<64xf16>, vector<4xf16>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @fast_root(
  // CHECK: "llvm.amdgcn.rsq"
  gpu.func @fast_root(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = math.rsqrt %v {norm.normal} : f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @negative_subnormal_root(
  // CHECK-NOT: amdgcn.rsq
  // CHECK: "llvm.sqrt"
  // CHECK: llvm.fdiv
  gpu.func @negative_subnormal_root(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) kernel attributes {norm.schedule = #schedule} {
    %v = memref.load %x[%i] : memref<64xf32>
    %r = math.rsqrt %v : f32
    memref.store %r, %y[%i] : memref<64xf32>
    gpu.return
  }

  // CHECK-LABEL: llvm.func @silu(
  // CHECK: "llvm.amdgcn.exp2"
  // CHECK: "llvm.amdgcn.rcp"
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
    // expected-error@+1 {{only by add, maxui and or}}
    %r = gpu.subgroup_reduce mul %v : (f32) -> f32
    memref.store %r, %y[] : memref<f32>
    gpu.return
  }
}

// -----

#schedule = {target = "CHIP", row_length = 128, rows_per_block = 2, threads_per_row = 32, vector_width = 4,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
gpu.module @kernels attributes {norm.target = "CHIP"} {
  gpu.func @negative_reduction(%v: f32, %y: memref<f32>) kernel attributes {norm.schedule = #schedule} {
    // expected-error@+1 {{can reduce only f32 or i32, across at most}}
    %r = gpu.subgroup_reduce add %v cluster(size = 4, stride = 2) : (f32) -> f32
    memref.store %r, %y[] : memref<f32>
    gpu.return
  }
}
