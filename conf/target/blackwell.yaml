# Blackwell: RTX 50 series.
compute_capability: "12.0"
precisions: [int4, nvfp4, int8, fp8, fp16, bf16, fp32]
