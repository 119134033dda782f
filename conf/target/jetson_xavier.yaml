# Jetson Xavier. The engine is built on the board, through target.python or from an export.
compute_capability: "7.2"
precisions: [int8, fp16, fp32]
