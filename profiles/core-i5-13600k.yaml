# Written from the makers' published specifications. Nothing here was measured.
format: mtptune-profile/1
name: core-i5-13600k
description: A hybrid-core desktop with two channels of DDR4-3200 and no GPU
source: published
os: linux
cpu:
  model: Intel Core i5-13600K
  arch: x86_64
  sockets: 1
  cores: 14
  threads: 20
  performance_cores: 6
  efficiency_cores: 8
  l3_groups: 1
  l3_mib: 24
  isa: [avx, avx2, fma, f16c, avx_vnni]
numa:
  - id: 0
    cpus: 0-19
    cores: 14
    socket: 0
    memory_gib: 32
memory:
  total_gib: 32
  installed_gib: 32
  dimms: 2
  type: DDR4
  speed_mts: 3200
  channels: 2
  peak_gbs: 51.2
gpus: []
