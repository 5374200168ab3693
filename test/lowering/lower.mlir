// A pipe of one process for each pass gives what --norm-lower gives.

// DEFINE: %{target} = gfx942
// DEFINE: %{front} = norm-opt %variants --norm-fuse | norm-opt --norm-decompose | norm-opt --norm-merge-reductions \
// DEFINE:   | norm-opt --norm-schedule=target=%{target} | norm-opt --norm-to-vector
// DEFINE: %{compare} = norm-opt %variants --norm-lower=target=%{target} | diff - %t

// RUN: %{front} | norm-opt --norm-to-gpu | norm-opt --norm-to-rocdl -o %t
// RUN: %{compare}
// RUN: FileCheck %s < %t

// REDEFINE: %{target} = sm_90
// RUN: %{front} | norm-opt --norm-to-gpu | norm-opt --norm-to-nvvm -o %t
// RUN: %{compare}

// REDEFINE: %{target} = cpu
// RUN: %{front} | norm-opt --norm-to-llvm -o %t
// RUN: %{compare}

// CHECK-COUNT-8: llvm.func @{{.*}}_kernel(
// CHECK-NOT: llvm.func
