# An engine for the best TensorRT that is installed.
engine: true
