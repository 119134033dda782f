# An engine for full TensorRT, built on the GPU of this machine or of target.python.
runtime: full
