import asyncio

import aiorpc


async def test_a_pool_avoids_a_replica_that_fails_at_once_and_returns_to_it():
    broken = {"quick"}

    def replica(name):
        service = aiorpc.Service()

        @service.expose
        async def who():
            if name in broken:
                raise KeyError(name)
            await asyncio.sleep(0.005)
            return name

        service.expose(lambda: None, name="ping")
        return aiorpc.serve(service)

    async def calls():
        outcomes = []
        for _ in range(30):
            outcomes += await asyncio.gather(pool.call("who"), return_exceptions=True)
            if broken:
                await pool.call("ping")
        return outcomes

    async with replica("quick") as a, replica("slow") as b, aiorpc.pool([a.address, b.address]) as pool:
        outcomes = [each for own in await asyncio.gather(*(calls() for _ in range(4))) for each in own]
        assert outcomes.count("slow") > 0.75 * len(outcomes)
        broken.clear()
        while "quick" not in await calls():
            pass
