# The paper states this beside Figure 13, with no plot. Assumed: the full recipe, from the first step.
title: The Hadamard transform's signs on the 1.2B
experiment: transformer_1b
baseline: bf16
scales: {paper: [backend=emulated]}  # Transformer Engine has no random signs

arms:
  bf16: {label: BF16, precision: bf16}
  fixed: {label: One fixed vector, precision: nvfp4}
  unsigned: {label: No signs, precision: nvfp4_signs_none}
  random: {label: New signs each time, precision: nvfp4_signs_random}

claims:
  - says: The small model needs no random signs
    paper: no difference
    effect: 0
    arm: unsigned
    against: fixed
    test: within
    margin: 0.3
    technique: {study: figure8, claim: 4}
  - says: Drawing new signs each time does not help the small model
    paper: no difference
    effect: 0
    arm: random
    against: fixed
    test: within
    margin: 0.3
    technique: {study: figure8, claim: 4}
