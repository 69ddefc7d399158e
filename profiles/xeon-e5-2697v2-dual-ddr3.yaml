# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: xeon-e5-2697v2-dual-ddr3
description: Two Ivy Bridge Xeons with eight channels of DDR3-1866 and no AVX2
source: published
os: linux
cpu:
  model: Intel Xeon E5-2697 v2
  arch: x86_64
  sockets: 2
  cores: 24
  threads: 48
  l3_groups: 2
  l3_mib: 60
  isa: [avx, f16c]
numa:
  - id: 0
    cpus: 0-11,24-35
    cores: 12
    socket: 0
    memory_gib: 64
  - id: 1
    cpus: 12-23,36-47
    cores: 12
    socket: 1
    memory_gib: 64
memory:
  total_gib: 128
  installed_gib: 128
  dimms: 8
  type: DDR3
  speed_mts: 1866
  channels: 8
  peak_gbs: 119.4
gpus: []
