title: Which tensors of the 1.2B round stochastically
experiment: transformer_1b
baseline: bf16
scales: {paper: [backend=emulated]}  # backend=transformer_engine can run these arms too

arms:
  bf16: {label: BF16, precision: bf16}
  gradients: {label: Gradients, precision: nvfp4_base_last4_sr_gradients}
  backward: {label: All backward tensors, precision: nvfp4_base_last4_sr_backward}
  activations: {label: Activations, precision: nvfp4_base_last4_sr_activations}
  weights: {label: Weights, precision: nvfp4_base_last4_sr_weights}

# The divergences of Figures 9 and 10 come after 0.07T to 0.7T tokens. A worse loss is our stand-in for them.
claims:
  - {says: Stochastic rounding of gradients is stable, paper: stable, arm: gradients, test: stable, onset: 0.7T}
  - says: Rounding all backward tensors stochastically adds little
    paper: little better
    arm: backward
    against: gradients
    test: within
    margin: 0.3
    technique: {study: figure8, claim: 5}
  - {says: Stochastic rounding of activations diverges, paper: diverges, arm: activations, test: diverges, onset: 0.7T}
  - {says: Stochastic rounding of weights diverges, paper: diverges, arm: weights, test: diverges, onset: 0.7T}
  - {says: Stochastic rounding is worse on activations than on gradients, paper: diverges, source: ours, arm: activations, against: gradients, test: worse}
  - {says: Stochastic rounding is worse on weights than on gradients, paper: diverges, source: ours, arm: weights, against: gradients, test: worse}
