# A sample of version 1, which later releases must go on reading.
version: 1
tuning:
  threads_per_row: 192
  passes: 2
kernels:
- target: gfx942
  kernel: rows=bf16 reduce=mean out=bf16
  shape: ?x4096
  tuning: {threads_per_row: 64, waves_per_eu: 2}
- target: gfx942
  kernel: rows=bf16 reduce=mean out=bf16
  shape: 8x4096
  note: decode
  tuning:
    chunks: 1
