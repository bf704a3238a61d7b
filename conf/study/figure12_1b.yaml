# The paper states this beside Figure 12, with no plot. Assumed: the full recipe, from the first step.
title: The size of the Hadamard transform on the 1.2B
experiment: transformer_1b
baseline: bf16
scales: {paper: [backend=emulated]}  # Transformer Engine has only size 16

arms:
  bf16: {label: BF16, precision: bf16}
  size2: {label: Size 2, precision: nvfp4, overrides: [precision.recipe.wgrad.hadamard.size=2, precision.name=nvfp4_rht2]}
  size16: {label: Size 16, precision: nvfp4}
  size128: {label: Size 128, precision: nvfp4_rht128}

claims:
  - says: Size 2 is as good as 16 on the small model
    paper: no difference
    effect: 0
    arm: size2
    against: size16
    test: within
    margin: 0.3
    technique: {study: figure8, claim: 4}
  - says: Size 128 is as good as 16 on the small model
    paper: no difference
    effect: 0
    arm: size128
    against: size16
    test: within
    margin: 0.3
    technique: {study: figure8, claim: 4}
