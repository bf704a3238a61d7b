# The comparisons that the README names. `repro claims` draws them, and lists them at the top of claims.md.
baselines:
  FP8:
    - {label: "Hybrid of 62 blocks in NVFP4, with the paper's blocks in BF16", arm: paper_depth.nvfp4, against: paper_depth.fp8, paper: -1.5}
    - {label: "Hybrid of 7 blocks in NVFP4, with the first and last in BF16", arm: figure2.nvfp4, against: figure2.fp8, paper: -1.5}
  BF16:
    - {label: "Hybrid of 7 blocks in NVFP4, with only the last in BF16", arm: figure6.nvfp4, against: figure6.bf16, paper: -1.5}
    - {label: "Transformer of width 96 in NVFP4", arm: gap_by_width.nvfp4_96, against: gap_by_width.bf16_96}
    - {label: "Transformer of width 32 in NVFP4", arm: gap_by_width.nvfp4, against: gap_by_width.bf16}
    - {label: "Transformer of width 32 in Quartet II", arm: recipe_ranking.quartet2, against: gap_by_width.bf16}
  the paper's choice of BF16 blocks:
    - {label: "Transformer of 12 blocks: the first 4 in place of the last 4", arm: divergence_by_rate.first4, against: divergence_by_rate.last4}
    - {label: "Hybrid of 62 blocks: the first 8 and last 2 in place of 2 and 8", arm: paper_depth.mirrored, against: paper_depth.nvfp4}
