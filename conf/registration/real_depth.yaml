# The paper's placement at the paper's depth, fixed before any of it ran. results/registration.md explains it.
# Once a run has begun, change nothing here or in this study: write another registration instead.
scale: cpu
first_seed: 2000
overrides: [train.validation_sequences=512, train.validate_every=0.2]

studies:
  paper_depth: {seeds: 8, arms: [fp8, nvfp4, mirrored]}
