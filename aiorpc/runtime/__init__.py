"""Makes requests and runs them.

An `Endpoint` is one server or client, and has `Connection`s. On each, a `Call` is a request that this side
sent and an `IncomingRequest` one that it received. Their state belongs to the endpoint's loop: other threads
encode, decode and run handlers, and hand the outcome back with `loop.post`.
"""
