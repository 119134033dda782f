# An engine for full TensorRT 10 or 11, built on the GPU of this machine.
runtime: full
