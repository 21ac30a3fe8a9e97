"""Keeps the functions and classes of a script on a worker, with their state.

For each call the caller builds an `ObjectGraph` of all that the code can reach, and `versions` numbers the
objects in it. Together they are a `CodeSnapshot`. A `CodeSender` pickles the versions that its worker lacks
as a `CodeBundle`, which travels ahead of the call.

The worker keeps the objects by number in a `CodeCache`. A `ClientState` holds the script's variables
there, and a `CallView` gives each call the values that they had when it was made.

A worker that passes code on counts as another client there, with its own state. Plain containers of 512 items
or more are sent whole. Code cannot be kept, and so may not write to its variables, if it goes to a relayed
ref, or if they hold a `by_value()` or a jagged or wrapper tensor that requires gradients.
"""
