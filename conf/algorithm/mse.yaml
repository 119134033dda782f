# Least squared error.
name: mse
