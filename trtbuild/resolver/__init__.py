"""The stages of one build, their keys, and running those that are out of date."""
