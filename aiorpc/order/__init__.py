"""Program order: what a task or a thread starts on a model takes effect in that order, awaited or not.

`operations` says which operations conflict, `fence` delays those that do, and `early_reads` makes torch's own
code wait for a backward pass.
"""
