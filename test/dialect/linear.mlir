// RUN: norm-opt %s --split-input-file --verify-diagnostics | norm-opt --split-input-file | FileCheck %s

// CHECK-LABEL: @forms
// CHECK: "norm.linear"(%{{.*}}) : (tensor<?x2x64xbf16>, tensor<8x64xbf16>, tensor<8xf32>) -> tensor<?x2x8xbf16>
// CHECK: "norm.linear"(%{{.*}}) : (tensor<?xi8>, tensor<?x?xf8E4M3FN>) -> tensor<?xf32>
func.func @forms(%x: tensor<?x2x64xbf16>, %w: tensor<8x64xbf16>, %b: tensor<8xf32>, %q: tensor<?xi8>,
                 %codes: tensor<?x?xf8E4M3FN>) -> (tensor<?x2x8xbf16>, tensor<?xf32>) {
  %y = "norm.linear"(%x, %w, %b) : (tensor<?x2x64xbf16>, tensor<8x64xbf16>, tensor<8xf32>) -> tensor<?x2x8xbf16>
  %z = "norm.linear"(%q, %codes) : (tensor<?xi8>, tensor<?x?xf8E4M3FN>) -> tensor<?xf32>
  return %y, %z : tensor<?x2x8xbf16>, tensor<?xf32>
}

// -----

func.func @wide(%x: tensor<1x64xf32>, %w: tensor<8x64xf32>) {
  // expected-error @below {{x must be a ranked tensor of f16 or bf16 or i8}}
  %y = "norm.linear"(%x, %w) : (tensor<1x64xf32>, tensor<8x64xf32>) -> tensor<1x8xf32>
  return
}

// -----

func.func @mixed(%x: tensor<1x64xf16>, %w: tensor<8x64xbf16>) {
  // expected-error @below {{cannot multiply f16 rows by a weight of bf16}}
  %y = "norm.linear"(%x, %w) : (tensor<1x64xf16>, tensor<8x64xbf16>) -> tensor<1x8xf16>
  return
}

// -----

func.func @transposed(%x: tensor<1x64xf16>, %w: tensor<64x8xf16>) {
  // expected-error @below {{the row length of tensor<1x64xf16>, but is tensor<64x8xf16>}}
  %y = "norm.linear"(%x, %w) : (tensor<1x64xf16>, tensor<64x8xf16>) -> tensor<1x8xf16>
  return
}

// -----

func.func @bias(%x: tensor<1x64xf16>, %w: tensor<8x64xf16>, %b: tensor<64xf16>) {
  // expected-error @below {{bias must have shape 8}}
  %y = "norm.linear"(%x, %w, %b) : (tensor<1x64xf16>, tensor<8x64xf16>, tensor<64xf16>) -> tensor<1x8xf16>
  return
}

// -----

func.func @result(%x: tensor<1x64xf16>, %w: tensor<8x64xf16>) {
  // expected-error @below {{y must have shape 1x8}}
  %y = "norm.linear"(%x, %w) : (tensor<1x64xf16>, tensor<8x64xf16>) -> tensor<8xf16>
  return
}

// -----

func.func @too_large(%x: tensor<1x64xf16>, %w: tensor<16777217x64xf16>) {
  // expected-error @below {{the limit on each of its sizes is 16777216}}
  %y = "norm.linear"(%x, %w) : (tensor<1x64xf16>, tensor<16777217x64xf16>) -> tensor<1x16777217xf16>
  return
}
