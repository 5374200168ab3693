// RUN: norm-opt %s --split-input-file --verify-diagnostics --norm-to-llvm | FileCheck %s --implicit-check-not=xf8E

// A row has one thread, and every format but f16 is rounded in integer or f32 arithmetic.

#schedule = {target = "cpu", row_length = 32, rows_per_block = 1, threads_per_row = 1, vector_width = 32,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}

module { module @kernels attributes {norm.target = "cpu"} {
  // A sum folds the vector in halves, and not one element at a time.
  // CHECK-LABEL: llvm.func @reduction(
  // CHECK-SAME: !llvm.ptr, %{{.*}}: !llvm.ptr, %{{.*}}: i64)
  // CHECK: llvm.fadd {{.*}} : vector<16xf32>
  // CHECK: llvm.fadd {{.*}} : vector<8xf32>
  // CHECK-NOT: vector.reduce
  func.func @reduction(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<32xf32>
    %r = vector.reduction <add>, %v : vector<32xf32> into f32
    memref.store %r, %y[%i] : memref<64xf32>
    return
  }

  // A rope's partners are one load and a shuffle.
  // CHECK-LABEL: llvm.func @rope(
  // CHECK: %[[WINDOW:.*]] = llvm.load {{.*}} vector<4xf32>
  // CHECK-NOT: {{gather|llvm.load}}
  // CHECK: llvm.shufflevector %[[WINDOW]], %[[WINDOW]] [1, 0, 3, 2]
  func.func @rope(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) attributes {norm.schedule = #schedule} {
    %columns = vector.step : vector<4xindex>
    %ones = arith.constant dense<1> : vector<4xindex>
    %others = arith.xori %columns, %ones : vector<4xindex>
    %all = vector.constant_mask [4] : vector<4xi1>
    %none = ub.poison : vector<4xf32>
    %r = vector.gather %x[%i] [%others], %all, %none {norm.window = {alignment = 16, shuffle = array<i32: 1, 0, 3, 2>}}
        : memref<64xf32>, vector<4xindex>, vector<4xi1>, vector<4xf32> into vector<4xf32>
    vector.store %r, %y[%i] : memref<64xf32>, vector<4xf32>
    return
  }

  // An fma both scales and rounds.
  // CHECK-LABEL: llvm.func @int8(
  // CHECK-NOT: {{fptosi|roundeven}}
  // CHECK: llvm.intr.fma
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @int8(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %scaled = arith.mulf %v, %v : vector<4xf32>
    %whole = math.roundeven %scaled : vector<4xf32>
    %codes = arith.fptosi %whole : vector<4xf32> to vector<4xi8>
    vector.store %codes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // The exponent is raised to that of the format's least normal number, which is 128 minus its bias.
  // CHECK-LABEL: llvm.func @e4m3(
  // CHECK: llvm.mlir.constant(dense<121>
  // CHECK: llvm.fadd
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @e4m3(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FN>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // CHECK-LABEL: llvm.func @e5m2(
  // CHECK: llvm.mlir.constant(dense<113>
  // CHECK: llvm.fadd
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @e5m2(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // CHECK-LABEL: llvm.func @e4m3fnuz(
  // CHECK: llvm.mlir.constant(dense<120>
  // CHECK: llvm.fadd
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @e4m3fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E4M3FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // CHECK-LABEL: llvm.func @e5m2fnuz(
  // CHECK: llvm.mlir.constant(dense<112>
  // CHECK: llvm.fadd
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @e5m2fnuz(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<4xf32> to vector<4xf8E5M2FNUZ>
    %bytes = arith.bitcast %codes : vector<4xf8E5M2FNUZ> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // CHECK-LABEL: llvm.func @fp4(
  // CHECK: llvm.mlir.constant(dense<127>
  // CHECK: llvm.fadd
  // CHECK: llvm.trunc {{.*}} to vector<4xi8>
  func.func @fp4(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<8xf32>
    %codes = arith.truncf %v {norm.in_range} : vector<8xf32> to vector<8xf4E2M1FN>
    %bytes = vector.bitcast %codes : vector<8xf4E2M1FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // Without norm.in_range, the values are clamped first.
  // CHECK-LABEL: llvm.func @out_of_range(
  // CHECK: llvm.intr.maximum
  // CHECK: llvm.intr.minimum
  func.func @out_of_range(%x: memref<64xf32>, %y: memref<64xi8>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %codes = arith.truncf %v : vector<4xf32> to vector<4xf8E4M3FN>
    %bytes = arith.bitcast %codes : vector<4xf8E4M3FN> to vector<4xi8>
    vector.store %bytes, %y[%i] : memref<64xi8>, vector<4xi8>
    return
  }

  // An e5m2 code is the high byte of an f16.
  // CHECK-LABEL: llvm.func @from_e5m2(
  // CHECK: llvm.shl
  // CHECK-NOT: llvm.fmul
  // CHECK: llvm.fpext {{.*}} vector<4xf16>
  func.func @from_e5m2(%x: memref<64xi8>, %y: memref<64xf32>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xi8>, vector<4xi8>
    %codes = arith.bitcast %v : vector<4xi8> to vector<4xf8E5M2>
    %wide = arith.extf %codes : vector<4xf8E5M2> to vector<4xf32>
    vector.store %wide, %y[%i] : memref<64xf32>, vector<4xf32>
    return
  }

  // CHECK-LABEL: llvm.func @bf16(
  // CHECK-NOT: fptrunc
  // CHECK: llvm.mlir.constant(dense<32767>
  // CHECK: llvm.store {{.*}} vector<4xi16>
  func.func @bf16(%x: memref<64xf32>, %y: memref<64xbf16>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %r = arith.truncf %v : vector<4xf32> to vector<4xbf16>
    vector.store %r, %y[%i] : memref<64xbf16>, vector<4xbf16>
    return
  }

  // CHECK-LABEL: llvm.func @f16(
  // CHECK: llvm.fptrunc {{.*}} to vector<4xf16>
  func.func @f16(%x: memref<64xf32>, %y: memref<64xf16>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %r = arith.truncf %v : vector<4xf32> to vector<4xf16>
    vector.store %r, %y[%i] : memref<64xf16>, vector<4xf16>
    return
  }

  // These are polynomials, and call no library.
  // CHECK-LABEL: llvm.func @elementary(
  // CHECK: llvm.intr.fma
  // CHECK-NOT: {{llvm.call |intr.exp|intr.log|tanh|erf}}
  func.func @elementary(%x: memref<64xf32>, %y: memref<64xf32>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<4xf32>
    %a = math.exp %v : vector<4xf32>
    %b = math.log %a : vector<4xf32>
    %c = math.tanh %b : vector<4xf32>
    %r = math.erf %c : vector<4xf32>
    vector.store %r, %y[%i] : memref<64xf32>, vector<4xf32>
    return
  }
} }

// -----

#schedule = {target = "cpu", row_length = 32, rows_per_block = 1, threads_per_row = 1, vector_width = 32,
    chunks = 1, resident = true, passes = 1, prefetch = 0, wide_sums = false, alignment = 16}
module { module @kernels attributes {norm.target = "cpu"} {
  func.func @negative_product(%x: memref<64xf32>, %i: index) attributes {norm.schedule = #schedule} {
    %v = vector.load %x[%i] : memref<64xf32>, vector<32xf32>
    // expected-error@+1 {{only by add, maxui and or}}
    %r = vector.reduction <mul>, %v : vector<32xf32> into f32
    memref.store %r, %x[%i] : memref<64xf32>
    return
  }
} }

// -----

module { module @kernels attributes {norm.target = "cpu"} {
  // expected-error@+1 {{--norm-to-llvm needs a schedule}}
  func.func @negative_no_schedule() {
    return
  }
} }
