"""All that runs where TensorRT is. It needs Python 3.8, TensorRT and the driver, and imports nothing else."""
