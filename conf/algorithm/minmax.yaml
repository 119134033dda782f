# The largest magnitude seen. Nothing is clipped.
name: minmax
