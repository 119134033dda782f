"""Samples: finding them, choosing them and turning them into model inputs."""
