"""Uses a worker of another release: the public protocol works, and code and training are refused."""

import asyncio
import sys

import torch

import aiorpc

same = torch.testing.assert_close


async def refusal_of(future):
    (error,) = await asyncio.gather(future, return_exceptions=True)
    return isinstance(error, aiorpc.RpcError) and "Upgrade both" in str(error)


async def main(token, address):
    async with aiorpc.connect(address, token=token, allow_code=True) as worker:
        value = {"small": torch.ones(2), "large": torch.rand(300, 300).t(), "rest": (1, "two", None, {3.0})}
        echoed = await worker.call("echo", value)
        assert echoed.pop("rest") == value.pop("rest")
        same(echoed, value)
        for long in (list(range(5000)), [{"id": n} for n in range(50)]):
            assert await worker.call("echo", long) == long
        assert [item async for item in worker.stream("count", 40)] == list(range(40))
        (error,) = await asyncio.gather(worker.call("count_of", "x"), return_exceptions=True)
        assert type(error) is ValueError
        kept = worker.remote("echo", torch.arange(3))
        same(await worker.call("echo", kept.by_value()), await kept.to_here())

        x = torch.ones(2, requires_grad=True)
        assert await refusal_of(worker.call(torch.neg, x))
        assert await refusal_of(worker.call(lambda: x))
        backward = aiorpc.backward((await worker.call("sine", x)).sum())
        if aiorpc.__version__ == "0.1.0":  # It speaks as the clients in other languages do.
            await backward
            same(x.grad, x.detach().cos())
        else:
            assert await refusal_of(backward) and x.grad is None
        print(aiorpc.__file__, await worker.call("package"), sep="\n")


if __name__ == "__main__":
    aiorpc.run(main(*sys.argv[1:]))
