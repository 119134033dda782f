# Jetson Orin. The engine is built on the board, through target.python or from an export.
compute_capability: "8.7"
precisions: [int4, int8, fp16, bf16, fp32]
