"""A connection's calls in both directions.

An `Endpoint` is one server or client, and has `Connection`s. On each, a `Call` is a request that this side
sent and an `Invocation` one that it received. Their state belongs to the endpoint's loop: other threads
encode, decode and run handlers, and hand the outcome to the loop with `home.post`.
"""
