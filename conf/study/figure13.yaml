title: The Hadamard transform's signs on the 12B
experiment: hybrid_12b
metric: loss
until: 39%
baseline: fp8
scales: {paper: [backend=emulated]}  # Transformer Engine has no random signs

arms:
  fp8: {label: FP8, precision: fp8}
  fixed: {label: One fixed vector, precision: nvfp4, paper: -0.69}
  unsigned: {label: No signs, precision: nvfp4_signs_none, branch: &at {arm: fixed, at: 34.3%}, paper: -0.87}
  random: {label: New signs each time, precision: nvfp4_signs_random, branch: *at, paper: -0.69}

claims:
  - {says: Leaving out the random signs hurts, paper: -0.18%, effect: -0.18, arm: unsigned, against: fixed, test: worse}
  - says: Drawing new signs each time does not help
    paper: 0.00%
    effect: 0.00
    arm: random
    against: fixed
    test: within
    margin: 0.3
    technique: {study: figure4, claim: 3}
