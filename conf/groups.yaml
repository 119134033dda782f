# The file of each config group that a recipe gets unless it chooses another.
algorithm: auto
target: tensorrt
