# Both ways of drafting, and a batch that is too large.
format: mtptune-grid/1
spec: [none, draft]
ubatch: 128, 384  # a list without brackets
