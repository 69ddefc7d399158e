# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: nvidia-gb10-unified
description: An NVIDIA GB10 with 128 GB of unified LPDDR5X on a 256-bit bus
source: published
os: linux
cpu:
  model: NVIDIA GB10
  arch: aarch64
  sockets: 1
  cores: 20
  threads: 20
  performance_cores: 10
  efficiency_cores: 10
  l3_groups: 2
  l3_mib: 24
  isa: [neon, dotprod, i8mm, sve]
numa:
  - id: 0
    cpus: 0-19
    cores: 20
    socket: 0
    memory_gib: 128
memory:
  total_gib: 128
  installed_gib: 128
  type: LPDDR5X
  speed_mts: 8533
  channels: 16
  channel_bits: 16
  peak_gbs: 273.1
gpus:
  - name: NVIDIA GB10
    vendor: nvidia
    unified: true
    peak_gbs: 273
