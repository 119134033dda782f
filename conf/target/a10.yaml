# Ampere: A10, A40, RTX 30 series.
compute_capability: "8.6"
precisions: [int4, int8, fp16, bf16, fp32]
