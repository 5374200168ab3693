// RUN: norm-opt %s | norm-opt | FileCheck %s --implicit-check-not=SegmentSizes
// RUN: norm-opt %s --emit-bytecode | norm-opt | FileCheck %s
// RUN: norm-opt %s --cse | FileCheck %s --check-prefix=PURE

!x = tensor<?x4x64xbf16>
!row = tensor<?x4x1xf32>

// CHECK-LABEL: @norms
// CHECK-SAME: (%[[X:[a-z0-9]+]]: {{.*}}, %[[W:[a-z0-9]+]]: tensor<64xf32>, %[[HEADS:[a-z0-9]+]]:
func.func @norms(%x: !x, %w: tensor<64xf32>, %heads: tensor<4x64xf16>) -> (!x, !x, !row, !x, !row) {
  // CHECK: "norm.rmsnorm"(%[[X]]) {eps = 0.000000e+00 : f32}
  %a = "norm.rmsnorm"(%x) {eps = 0.0 : f32} : (!x) -> !x
  // CHECK: :2 = "norm.rmsnorm"(%[[X]], %[[HEADS]]) {{.*}} round_before_weight = bf16, weight_offset = 1.0
  %b, %rstd = "norm.rmsnorm"(%x, %heads) {eps = 1.0e-6 : f32, weight_offset = 1.0 : f32, round_before_weight = bf16}
      : (!x, tensor<4x64xf16>) -> (!x, !row)
  // CHECK: :3 = "norm.layernorm"(%[[X]], %[[W]], %[[W]]) {{.*}}other.note
  %c, %mean, %unused = "norm.layernorm"(%x, %w, %w) {eps = 1.0e-5 : f32, other.note}
      : (!x, tensor<64xf32>, tensor<64xf32>) -> (!x, !row, !row)
  return %a, %b, %rstd, %c, %mean : !x, !x, !row, !x, !row
}

// CHECK-LABEL: @quantisers
func.func @quantisers(%x: tensor<?x?xf16>, %smooth: tensor<?xf32>, %scale: tensor<f32>)
    -> (tensor<?x?xi8>, tensor<?x?xi8>) {
  // CHECK: %[[SUM:.*]] = "norm.fused_add"
  %sum = "norm.fused_add"(%x, %x) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  // CHECK: "norm.quant"(%[[SUM]], %{{.*}}) {qmax = 100 : i64}
  %q, %s = "norm.quant"(%sum, %smooth) {qmax = 100} : (tensor<?x?xf32>, tensor<?xf32>) -> (tensor<?x?xi8>, tensor<?x1xf32>)
  // CHECK: "norm.quant_static"(%[[SUM]],
  %fixed = "norm.quant_static"(%sum, %scale) : (tensor<?x?xf32>, tensor<f32>) -> tensor<?x?xi8>
  return %q, %fixed : tensor<?x?xi8>, tensor<?x?xi8>
}

// PURE-LABEL: @pure
// PURE-NEXT: %[[Y:.*]] = "norm.rmsnorm"
// PURE-NEXT: return %[[Y]], %[[Y]]
func.func @pure(%x: !x) -> (!x, !x) {
  %a = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (!x) -> !x
  %b = "norm.rmsnorm"(%x) {eps = 1.0 : f32} : (!x) -> !x
  %dead = "norm.layernorm"(%x) {eps = 1.0 : f32} : (!x) -> !x
  return %a, %b : !x, !x
}
