# Jetson Xavier. The engine is built on the board, from the files of trtbuild export.
compute_capability: "7.2"
precisions: [int8, fp16, fp32]
engine: false
