# Ada: L4, L40, RTX 40 series.
compute_capability: "8.9"
precisions: [int4, int8, fp8, fp16, bf16, fp32]
