# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: xeon-e5-2680v4-dual
description: Two Broadwell Xeons with eight channels of DDR4-2400
source: published
os: linux
cpu:
  model: Intel Xeon E5-2680 v4
  arch: x86_64
  sockets: 2
  cores: 28
  threads: 56
  l3_groups: 2
  l3_mib: 70
  isa: [avx, avx2, fma, f16c]
numa:
  - id: 0
    cpus: 0-13,28-41
    cores: 14
    socket: 0
    memory_gib: 128
  - id: 1
    cpus: 14-27,42-55
    cores: 14
    socket: 1
    memory_gib: 128
memory:
  total_gib: 256
  installed_gib: 256
  dimms: 8
  type: DDR4
  speed_mts: 2400
  channels: 8
  peak_gbs: 153.6
gpus: []
