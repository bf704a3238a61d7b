# The other studies' hybrid is too shallow for the paper's placement of BF16 blocks. This one has all 62.
# That hybrid ends 2.5% behind with the paper's share of FP4, but with its first block quantized, and our Transformer
# needs its first blocks most. So we predict a gap of less than 2% here, and that the mirrored placement does better.
title: The 12B's own depth, with the paper's BF16 blocks and their mirror image
experiment: hybrid_12b
baseline: fp8
scales:
  cpu:
    - model=hybrid_deep_mini
    - &blocks "bf16_blocks={fp4: {first: 2, last: 8}, fp8: {first: 1, last: 2}}"
    - train.steps=750
  gpu:
    - model=hybrid_deep_100m
    - *blocks

arms:
  fp8: {label: FP8, precision: fp8}
  nvfp4: {label: First 2 and last 8 in BF16, precision: nvfp4, paper: -1.5}
  mirrored:
    label: First 8 and last 2 in BF16
    precision: nvfp4
    overrides: [precision.name=nvfp4_first8_last2, "precision.placement={first: 8, last: 2}"]

claims:
  - says: With 62 blocks, NVFP4 is less than 1% behind FP8 when the decay begins
    paper: above -1%
    effect: -0.95
    arm: nvfp4
    at: 80%
    test: no_worse_than
    margin: 1
  - says: With 62 blocks, NVFP4 ends about 1.5% behind FP8
    paper: about -1.5%
    effect: -1.5
    tolerance: 0.3
    arm: nvfp4
    test: about
  - {says: NVFP4 ends less than 2% behind FP8, paper: not studied, source: ours, arm: nvfp4, test: no_worse_than, margin: 2}
  - says: Keeping the first 8 and last 2 in BF16 beats the paper's first 2 and last 8
    paper: not studied
    source: ours
    arm: mirrored
    against: nvfp4
    test: better
