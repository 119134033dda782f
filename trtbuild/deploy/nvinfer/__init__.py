"""The parts of the DeepStream export: what nvinfer feeds a graph, and how it reads the outputs."""
