"""The state of a connection: numbers, credits, refs and goodbyes. It does no I/O and has no clock."""
