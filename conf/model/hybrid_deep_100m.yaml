# The 12B's own 62 blocks with about 100M parameters, for the study paper_depth at `gpu` scale.
defaults: [hybrid_12b, _self_]
vocab_size: 49152
hidden_size: 384
ffn_size: 1536
heads: 6
kv_heads: 2
head_size: 64
mamba: {heads: 24, head_size: 32, groups: 2, state_size: 128}
init_std: 0.046
