"""Everything that touches TensorRT or a GPU."""
