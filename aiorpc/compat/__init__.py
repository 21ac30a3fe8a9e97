"""The public API of `torch.distributed.rpc`, `.autograd`, `.optim` and `.nn`, on aiorpc.

Of torch's private names it has those that libraries use. Beyond the manual's list, it differs in these:

`confirmed_by_owner()` is true once the value has been made, and for a ref that arrived in a call. After a
`remote` to oneself in a context, `local_value()` copies a result that has a `grad_fn`. A context copies a
gradient that is sparse, is not contiguous or shares its memory. `DistributedOptimizer` leaves `.grad` as it
was. TorchScript cannot wait on a failed future. A `wait_all` that was imported by name before `init_rpc`
raises only when all futures are done.
"""

from aiorpc.compat import autograd, nn, optim, rpc
from aiorpc.compat.installing import install

__all__ = ["autograd", "install", "nn", "optim", "rpc"]
