"""The gate that judges a build, and the recovery that gets a build through it."""
