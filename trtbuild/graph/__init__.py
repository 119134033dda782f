"""ONNX graphs: the normal form, the typed Q/DQ form, and running either on the CPU."""
