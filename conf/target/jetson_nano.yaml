# Jetson Nano. The engine is built on the board, from the files of trtbuild export.
compute_capability: "5.3"
precisions: [fp16, fp32]
