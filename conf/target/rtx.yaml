# An engine for TensorRT-RTX, which builds without a GPU.
runtime: rtx
