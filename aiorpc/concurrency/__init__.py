"""Futures, event loops and threads. Nothing here knows of RPC."""
