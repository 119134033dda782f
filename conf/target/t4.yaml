# Turing: T4, RTX 20 series.
compute_capability: "7.5"
precisions: [int8, fp16, fp32]
