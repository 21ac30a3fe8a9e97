"""Helpers that import nothing else of aiorpc."""
