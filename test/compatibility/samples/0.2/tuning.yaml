version: 1
kernels:
- target: gfx942
  kernel: attention=bf16 cache=bf16 rows=2
  note: 'attention_kernel, an estimate from the simulator''s counts, not a time: 1627.53 points, the default 1627.53, best of 4'
  tuning:
    tile_rows: 2
    row_waves: 1
    key_waves: 4
    column_waves: 1
    wave_keys: 32
    stages: 0
    workgroups_per_unit: 2
    split_keys: 512
    reloads_queries: false
    waves_per_eu: 2
    cache_hint: stream_loads
    dependent_launch: false
- target: gfx942
  kernel: rows=bf16 shared=f32/row reduce=mean out=bf16
  note: 'l2norm_kernel, an estimate from the simulator''s counts, not a time: 666.65 points, the default 1150.56, best of 4'
  tuning:
    rows_per_block: 16
    threads_per_row: 16
    vector_width: 8
    chunks: 2
    resident: true
    passes: 1
    prefetch: 0
    waves_per_eu: 0
    cache_hint: stream_residual
    backwards: false
    lookahead: false
    warm_rows: 0
    dependent_launch: false
- target: gfx942
  kernel: linear=bf16 weights=bf16 reductions=1
  tuning:
    tile_rows: 16
    tile_columns: 32
    depth_waves: 4
    wave_depth: 64
    panel_steps: 1
    warm_steps: 0
    waves_per_eu: 2
    cache_hint: stream_loads
    dependent_launch: false
