"""An empty service, for workers that are to have the stand-in accelerator."""

import aiorpc
from tests.devices import standin

standin.load()
service = aiorpc.Service()
