# Volta: V100. Needs full TensorRT 10 on that GPU.
compute_capability: "7.0"
precisions: [int8, fp16, fp32]
