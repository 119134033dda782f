# The magnitude that 99.99% of values stay under. algorithm.percentile sets another share.
name: percentile
