# Stop before the engine. Needs no TensorRT.
engine: false
