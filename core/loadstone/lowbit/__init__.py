"""Low-bit weights: how they are encoded, how they are held, and the modules that use them."""
