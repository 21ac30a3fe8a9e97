"""Messages generated from protos/aiorpc/v1 by scripts/stubs."""
