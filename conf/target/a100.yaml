# Ampere: A100, A30.
compute_capability: "8.0"
precisions: [int4, int8, fp16, bf16, fp32]
