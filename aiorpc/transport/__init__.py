"""Moves envelopes over a gRPC stream, and their buffers over a lane."""
