// RUN: norm-opt --norm-raise=take=rows %s | FileCheck %s
// RUN: norm-opt --norm-raise %s | FileCheck %s --check-prefix=NORMS
// RUN: not norm-opt --norm-raise=take=every %s 2>&1 | FileCheck %s --check-prefix=UNKNOWN

// NORMS-NOT: "norm.
// UNKNOWN: option 'take' must be 'norms', 'rows' or 'all', but is 'every'

!t = !torch.vtensor<[4,64],f32>

// CHECK-LABEL: func @swiglu
// CHECK: math.exp
// CHECK: %[[PRODUCT:.*]] = arith.mulf
// CHECK-NEXT: "norm.rows"(%[[PRODUCT]])
// CHECK-NOT: torch.aten
func.func @swiglu(%gate: !t, %up: !t) -> !t {
  %activated = torch.aten.silu %gate : !t -> !t
  %y = torch.aten.mul.Tensor %activated, %up : !t, !t -> !t
  return %y : !t
}

// CHECK-LABEL: func @negative_no_activation
// CHECK-NOT: norm.rows
func.func @negative_no_activation(%x: !t, %z: !t) -> !t {
  %y = torch.aten.mul.Tensor %x, %z : !t, !t -> !t
  return %y : !t
}
