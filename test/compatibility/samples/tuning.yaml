version: 1
kernels:
- target: gfx942
  kernel: rows=bf16+bf16 shared=bf16 reduce=amaxnum/128+mean out=bf16+f32/128+f8E4M3FNUZ
  shape: 5x1024
  note: 'f_kernel, an estimate from the simulator''s counts, not a time: 814.23 points, the default 1228.44, best of 11'
  tuning:
    rows_per_block: 1
    threads_per_row: 128
    vector_width: 8
    chunks: 1
    resident: true
    passes: 1
    prefetch: 1
    waves_per_eu: 0
    cache_hint: none
    backwards: false
