"""Which precision each layer gets, and why."""
