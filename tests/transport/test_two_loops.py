"""gRPC has one queue of events for all the loops of a process."""

from tests.runtime.processes import running


async def test_an_operation_that_outlives_its_loop_makes_no_noise_on_the_background_loop():
    source = """
    import grpc

    async def leave_a_watch(address):
        channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        await channel.channel_ready()
        watch = asyncio.create_task(channel.wait_for_state_change(grpc.ChannelConnectivity.READY))
        await asyncio.sleep(0)
        return channel, watch

    with aiorpc.serve(aiorpc.Service(), token="") as server:
        kept = asyncio.run(leave_a_watch(server.address))
        server.close(0).wait()
    with aiorpc.serve(aiorpc.Service(), token="") as other, aiorpc.connect(other.address) as client:
        client.stats().wait()
    """
    async with running(source) as process:
        assert (await process.ended(), process.stderr) == (0, "")
