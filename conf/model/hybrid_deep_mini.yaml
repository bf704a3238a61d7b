# The 12B's own 62 blocks at the width of hybrid_mini, for the study paper_depth at `cpu` scale.
defaults: [hybrid_12b, _self_]
vocab_size: 512
hidden_size: 64
ffn_size: 192
heads: 4
kv_heads: 1
head_size: 16
mamba: {heads: 8, head_size: 16, groups: 1, state_size: 16}
init_std: 0.11
