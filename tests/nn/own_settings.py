"""Settings that `own_layers` reads."""

FACTOR = 1
