"""Activation statistics, and the scales that follow from them."""
