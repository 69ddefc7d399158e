# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: xeon-e5-2670-ddr3
description: One Sandy Bridge Xeon with four channels of DDR3-1600 and no AVX2
source: published
os: linux
cpu:
  model: Intel Xeon E5-2670
  arch: x86_64
  sockets: 1
  cores: 8
  threads: 16
  l3_groups: 1
  l3_mib: 20
  isa: [avx]
numa:
  - id: 0
    cpus: 0-15
    cores: 8
    socket: 0
    memory_gib: 64
memory:
  total_gib: 64
  installed_gib: 64
  dimms: 4
  type: DDR3
  speed_mts: 1600
  channels: 4
  peak_gbs: 51.2
gpus: []
