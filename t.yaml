version: 1
kernels:
- target: gfx942
  kernel: attention=bf16 cache=bf16 rows=4 with=pages
  shape: 64x128
  note: 'decode_kernel, an estimate from the simulator''s counts, not a time: 5167.38 points, the default 5279.00, best of 5'
  tuning:
    tile_rows: 4
    row_waves: 1
    key_waves: 2
    column_waves: 1
    wave_keys: 16
    stages: 0
    workgroups_per_unit: 2
    split_keys: 0
    reloads_queries: false
    waves_per_eu: 2
    cache_hint: stream_loads
    dependent_launch: false
