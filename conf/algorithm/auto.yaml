# Least squared error, with clipping counted more heavily than rounding.
name: auto
