# Least Kullback-Leibler divergence, in the manner of TensorRT's entropy calibrator.
name: entropy
