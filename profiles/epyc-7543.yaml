# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: epyc-7543
description: One Milan EPYC with eight channels of DDR4-3200
source: published
os: linux
cpu:
  model: AMD EPYC 7543
  arch: x86_64
  sockets: 1
  cores: 32
  threads: 64
  l3_groups: 8
  l3_mib: 256
  isa: [avx, avx2, fma, f16c]
numa:
  - id: 0
    cpus: 0-63
    cores: 32
    socket: 0
    memory_gib: 256
memory:
  total_gib: 256
  installed_gib: 256
  dimms: 8
  type: DDR4
  speed_mts: 3200
  channels: 8
  peak_gbs: 204.8
gpus: []
