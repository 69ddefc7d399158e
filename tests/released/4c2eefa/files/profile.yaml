# The box under the stairs.
# An mtptune hardware profile. Edit it freely; null means unknown.
format: mtptune-profile/1
name: null
description: null
source: probed
os: linux
cpu:  # bought used
  model: Intel Xeon E5-2680 v4
  arch: x86_64
  sockets: 1
  cores: 4
  threads: 4
  performance_cores: null
  efficiency_cores: null
  usable_threads: 4
  usable_cores: 4
  usable_performance_cores: null
  l3_groups: null
  l3_mib: null
  isa: [avx, avx2, fma, f16c]
  performance_cpus: null
  offline_cpus: null
  allowed_cpus: null
  allowed_nodes: null
  quota: null
  governor: null
  virtual: false
numa:
- id: 0
  cpus: [0, 1, 2, 3]
  cores: 4
  socket: 0
  memory_gib: 64.0
  distances: [10]
  read_gbs: null
  remote_read_gbs: null
  remote_from: null
memory:
  total_gib: 62.72
  available_gib: 32.0
  limit_gib: null
  swap_used_gib: null
  memlock_mib: null
  memlock_unlimited: false
  slots: 4
  dimms: 4
  installed_gib: 64.0
  type: DDR4
  type_likely: null
  speed_mts: 2400
  speed_likely_mts: null
  speed_from: configured
  rated_mts: 2400
  channels: 4
  channels_likely: null
  channels_reason: The letter in each slot label is its channel.
  channel_bits: 64
  peak_gbs: 76.8
  peak_likely_gbs: null
  read_gbs: null
  read_by_threads: []
  knee_threads: null
  read_kernel: null
  typical_gbs: null
gpus: []
findings: []
results:
- model:
    arch: llama
    size_bytes: 2549888
    quant: Q8_0
    fingerprint: 1d086361256bc2d956ad4a55502947c1
  engine:
    dialect: mainline-9222
    version: 1 (fa4e000)
  settings:
    threads: 1
    batch_threads: 1
    ctx: 1024
    batch: 1024
    ubatch: 512
    slots: 1
    flash_attn: true
    spec: draft
    draft_len: 1
    draft_p_min: 0.0
  objective: decode
  gain: 1.5012
  gain_low: 1.4853
  gain_high: 1.5173
  decode_tps: 3001.3
  prefill_tps: 150060.0
  baseline_decode_tps: 1999.3
# Ask before changing this.
