"""The typed recipe and its composition by Hydra."""
