// DEFINE: %{front} = norm-opt %s --norm-fuse --norm-decompose --norm-merge-reductions
// RUN: %{front} --norm-schedule=target=gfx942 | FileCheck %s
// RUN: %{front} --norm-schedule='target=gfx1100 alignment=4 row-length=1024' | FileCheck %s --check-prefix=OPTIONS
// RUN: %{front} --norm-schedule=target=cpu | FileCheck %s --check-prefix=CPU
// RUN: %fails %{front} --norm-schedule=target=cpu --norm-schedule=target=sm_90 2>&1 | FileCheck %s --check-prefix=PINNED
// RUN: %fails %{front} --norm-schedule=target=gfx9000 2>&1 | FileCheck %s --check-prefix=TARGET
// RUN: %fails %{front} --norm-schedule=alignment=3 2>&1 | FileCheck %s --check-prefix=ALIGNMENT
// RUN: %fails norm-opt %s --norm-fuse --norm-schedule 2>&1 | FileCheck %s --check-prefix=EARLY
// PINNED: error: @short_kernel is scheduled for cpu, not sm_90
// TARGET: error: unknown target 'gfx9000'
// ALIGNMENT: error: alignment must be 1, 2, 4, 8 or 16, but is 3
// EARLY: error: {{.*}} run --norm-decompose first

// CHECK-LABEL: @short_kernel
// CHECK-SAME: resident = true, {{.*}} rows_per_block = 32 {{.*}} threads_per_row = 8 {{.*}} vector_width = 8
func.func @short(%x: tensor<?x128xbf16>) -> tensor<?x128xbf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x128xbf16>) -> tensor<?x128xbf16>
  return %y : tensor<?x128xbf16>
}

// CHECK-LABEL: @in_registers_kernel
// CHECK-SAME: passes = 1 {{.*}} resident = true, {{.*}} rows_per_block = 1 {{.*}} vector_width = 4
// CPU-LABEL: @in_registers_kernel
// CPU-SAME: passes = 2 {{.*}} resident = false, {{.*}} threads_per_row = 1
func.func @in_registers(%x: tensor<?x5120xf32>) -> tensor<?x5120xf32> {
  %y = "norm.layernorm"(%x) {eps = 1.0 : f32} : (tensor<?x5120xf32>) -> tensor<?x5120xf32>
  return %y : tensor<?x5120xf32>
}

// CHECK-LABEL: @odd_kernel
// CHECK-SAME: vector_width = 1
func.func @odd(%x: tensor<?x769xf16>) -> tensor<?x769xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x769xf16>) -> tensor<?x769xf16>
  return %y : tensor<?x769xf16>
}

!long = tensor<?x262144xf32>
!codes = tensor<?x262144xi8>

// CHECK-LABEL: @long_rmsnorm_quant_kernel
// CHECK-SAME: passes = 2 {{.*}} resident = false
// CPU-LABEL: @long_rmsnorm_quant_kernel
// CPU-SAME: wide_sums = true
func.func @long_rmsnorm_quant(%x: !long) -> !codes {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (!long) -> !long
  %q, %scale = "norm.quant"(%y) : (!long) -> (!codes, tensor<?x1xf32>)
  return %q : !codes
}

// CHECK-LABEL: @long_layernorm_quant_kernel
// CHECK-SAME: passes = 3 {{.*}} resident = false
func.func @long_layernorm_quant(%x: !long) -> !codes {
  %y = "norm.layernorm"(%x) {eps = 1.0 : f32} : (!long) -> !long
  %q, %scale = "norm.quant"(%y) : (!long) -> (!codes, tensor<?x1xf32>)
  return %q : !codes
}

// CHECK-LABEL: @negative_unknown_length_kernel
// CHECK-SAME: resident = false, row_length = 0
// OPTIONS-LABEL: @negative_unknown_length_kernel
// OPTIONS-SAME: alignment = 4 {{.*}} resident = true, row_length = 1024 {{.*}} threads_per_row = 32
func.func @negative_unknown_length(%x: tensor<?x?xf16>) -> tensor<?x?xf16> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}
