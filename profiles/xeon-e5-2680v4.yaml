# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: xeon-e5-2680v4
description: One Broadwell Xeon with four channels of DDR4-2400
source: published
os: linux
cpu:
  model: Intel Xeon E5-2680 v4
  arch: x86_64
  sockets: 1
  cores: 14
  threads: 28
  l3_groups: 1
  l3_mib: 35
  isa: [avx, avx2, fma, f16c]
numa:
  - id: 0
    cpus: 0-27
    cores: 14
    socket: 0
    memory_gib: 128
memory:
  total_gib: 128
  installed_gib: 128
  dimms: 4
  type: DDR4
  speed_mts: 2400
  channels: 4
  peak_gbs: 76.8
gpus: []
