// Standard input, one dash, and the order of flags.
// RUN: norm-opt -norm-fuse -symbol-dce -norm-decompose < %s | FileCheck %s --check-prefix=ORDER
// RUN: %fails norm-opt -norm-decompose -norm-fuse < %s 2>&1 | FileCheck %s --check-prefix=SWAPPED
// ORDER: norm.reduce
// SWAPPED: <stdin>:{{.*}} run --norm-fuse first

// Pipelines nest, and mix our passes with MLIR's.
// RUN: norm-opt %s --mlir-print-ir-before-all --mlir-print-ir-after-all --mlir-timing -o %t \
// RUN:   --pass-pipeline='builtin.module(norm-fuse, func.func(norm-decompose, canonicalize{max-iterations=2}, norm-schedule{target=cpu}))' \
// RUN:   2>&1 | FileCheck %s --check-prefix=STDERR
// RUN: FileCheck %s --check-prefix=SCHEDULED < %t
// STDERR: IR Dump Before norm-fuse
// STDERR: IR Dump After norm-fuse
// STDERR: IR Dump After norm-decompose
// STDERR-NEXT: func.func private @f_kernel
// STDERR: Total Execution Time
// STDERR: %) canonicalize
// SCHEDULED: target = "cpu"

// RUN: norm-opt %s --mlir-print-debuginfo --mlir-print-op-generic | FileCheck %s --check-prefix=GENERIC
// GENERIC: "func.func"
// GENERIC: loc("{{.*}}norm_opt.mlir":[[#@LINE+2]]:8)
func.func @f(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %y = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
