"""Verbs, progress bars and tables."""
