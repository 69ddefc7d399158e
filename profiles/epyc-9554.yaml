# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: epyc-9554
description: One Genoa EPYC with twelve channels of DDR5-4800
source: published
os: linux
cpu:
  model: AMD EPYC 9554
  arch: x86_64
  sockets: 1
  cores: 64
  threads: 128
  l3_groups: 8
  l3_mib: 256
  isa: [avx, avx2, fma, f16c, avx512, avx512_vnni, avx512_bf16]
numa:
  - id: 0
    cpus: 0-127
    cores: 64
    socket: 0
    memory_gib: 384
memory:
  total_gib: 384
  installed_gib: 384
  dimms: 12
  type: DDR5
  speed_mts: 4800
  channels: 12
  peak_gbs: 460.8
gpus: []
