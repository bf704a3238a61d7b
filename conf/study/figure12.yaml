title: The size of the Hadamard transform on the 12B
experiment: hybrid_12b
metric: loss
until: 39%
baseline: fp8
scales: {paper: [backend=emulated]}  # Transformer Engine has only size 16

arms:
  fp8: {label: FP8, precision: fp8}
  size16: {label: Size 16, precision: nvfp4, paper: -0.68}
  size4: {label: Size 4, precision: nvfp4_rht4, branch: &at {arm: size16, at: 34.3%}, paper: -1.21}
  size128: {label: Size 128, precision: nvfp4_rht128, branch: *at, paper: -0.62}

claims:
  - {says: Size 4 is worse than 16, paper: -0.53%, effect: -0.53, arm: size4, against: size16, test: worse}
  - says: Size 128 is about as good as 16
    paper: +0.06%
    effect: 0.06
    arm: size128
    against: size16
    test: within
    margin: 0.3
    technique: {study: figure4, claim: 3}
