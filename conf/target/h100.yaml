# Hopper: H100, H200. The engine is built on that GPU.
compute_capability: "9.0"
precisions: [int4, int8, fp8, fp16, bf16, fp32]
