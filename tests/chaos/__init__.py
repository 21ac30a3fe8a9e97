"""Runs a small cluster under load, with faults (`scripts/chaos`) or for a long time (`scripts/soak`).

A `Cluster` starts workers that serve `handlers` and clients that play `scenarios`. It steers them over
pipes, and they keep their evidence in a `Journal` of plain files, so no verdict depends on aiorpc working.
"""

import os

# gRPC would report each fault on stderr, which has to stay empty.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
