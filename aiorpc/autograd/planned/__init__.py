"""A backward pass whose calls form no tree: their graphs lead into each other, or it has `create_graph=True`.

In an ordinary pass a call's backward is a request and its reply, in an order that the callers know. Here
nobody knows it, so the pass has stages. First each process announces to the next where it will send
gradients, until all have walked their parts. Then each runs its engine once, and delivers one message to
each place that it has announced. With `create_graph`, a delivery is a recorded call, which leads into the
next pass.

`plan` is one process's part in that, `subgraph` what it finds by walking, and `stages` takes the messages.
"""
