# Jetson TX2. The engine is built on the board, from the files of trtbuild export.
compute_capability: "6.2"
precisions: [fp16, fp32]
