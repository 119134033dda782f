# Volta: V100. Needs full TensorRT on that GPU, 10.4 or older.
compute_capability: "7.0"
precisions: [int8, fp16, fp32]
