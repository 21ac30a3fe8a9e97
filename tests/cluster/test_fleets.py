"""Spawned workers that die, are started again, print, and draw random numbers."""

import asyncio
import os
import signal
import sys

import pytest

import aiorpc
from tests.support import eventually, run_python


def ask_peer(name):
    return aiorpc.current().peers[name].call(os.getpid)


@pytest.mark.heavy
async def test_a_fleet_gets_its_workers_back_and_says_how_they_died(tmp_path):
    async with aiorpc.spawn(2, env=[{"SHARD": "a"}, {"SHARD": "b"}], max_restarts=1) as fleet:
        first, second = fleet
        pid, ref, seen = await first.call(ask_peer, "worker1"), second.remote(list), []

        def count():
            seen.append(os.environ["SHARD"])
            return seen

        assert [await second.call(count), await second.call(count)] == [["b"], ["b", "b"]]
        restarted, early = fleet.restart(-1), [second.call(count), second.call(os.getpid)]
        await restarted
        assert await early[0] == ["b"] and await second.call(count) == ["b", "b"]
        assert await first.call(ask_peer, "worker1") == await early[1] != pid
        with pytest.raises(aiorpc.RefLost):
            await ref.to_here()

        squares = []

        def square(n):
            if n == 40 and squares is not None and not (tmp_path / "died").exists():
                (tmp_path / "died").write_text(os.environ["SHARD"])
                os.kill(os.getpid(), signal.SIGKILL)
            return n * n

        async with aiorpc.pool(fleet) as pool:
            async for result in pool.map(square, range(99), retries=1):
                squares.append(result)  # A change of the function's variables does not stop a retry.
            assert squares == [n * n for n in range(99)]
            await eventually(lambda: len(pool.live) == 2)
        spent = "ab".index((tmp_path / "died").read_text())
        for _ in range(2):  # The second call finds it dead.
            with pytest.raises(aiorpc.Disconnected, match=f"worker{spent} exited with code 3"):
                await fleet[spent].call(os._exit, 3)
        assert fleet.exit_codes[spent] == 3
        with pytest.raises(aiorpc.Disconnected, match=r"killed by SIGKILL.*memory") as caught:
            await fleet[1 - spent].call(signal.raise_signal, signal.SIGKILL)
        assert caught.value.maybe_ran
        waiting = fleet[1 - spent].call(os.getpid)  # The close comes while its process starts.
    with pytest.raises(aiorpc.Disconnected, match="closed"):
        await waiting
    with pytest.raises(aiorpc.Disconnected, match="closed"):
        await fleet.restart(0)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"env": [{}]}, ValueError),
        ({"env": {"RANK": 0}}, TypeError),
        ({"env": {"A=B": ""}}, ValueError),
        ({"env": "A=B"}, TypeError),
        ({"max_restarts": -1}, ValueError),
    ],
)
def test_bad_options_are_refused_before_anything_starts(options, error):
    with pytest.raises(error, match=r"env|max_restarts"):
        aiorpc.spawn(2, **options)


def test_forked_workers_have_their_own_numbers_environment_and_output():
    printed = run_python("""
        import contextlib, io, os, random, signal, sys, numpy as np, torch, aiorpc

        def draw():
            return torch.rand(()).item(), np.random.rand(), random.random(), os.environ["ME"]

        def last_words():
            print("caf\\u00e9", end="")
            print("oh", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGSEGV)  # It returns, but the answer must not get out.

        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        os.environ["ME"], cell, errors = "parent", io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(cell), contextlib.redirect_stderr(errors):
            with aiorpc.spawn(2, start_method="fork", env=[{"ME": "a"}, {"ME": "b"}]) as (a, b):
                drawn = {*a.call(draw).wait(), *b.call(draw).wait(), *draw()}
                for n in range(20):
                    a.call(print, n).wait()
                    assert cell.getvalue().endswith(f"{n}\\n")
                try:
                    b.call(last_words).wait()
                except aiorpc.Disconnected as error:
                    assert "worker1 was killed by SIGSEGV" in str(error), error
                    said = cell.getvalue()[-4:], errors.getvalue()[:25]
        print(len(drawn), ascii(said))
    """)
    assert printed.strip() == r"12 ('caf\xe9', 'oh\nFatal Python error: Se')"


def raise_group():
    try:
        try:
            int("x")
        except ValueError:
            {}["key"]
    except KeyError as member:
        member.add_note("of the member")
        group = ExceptionGroup("outer", [member, ExceptionGroup("inner", [OSError(2, "gone"), Custom()])])  # noqa: F821
        group.add_note("of the group")
        raise group from TypeError("the cause")


class Custom(Exception):
    pass


@pytest.mark.skipif(sys.version_info < (3, 11), reason="no exception groups")
@pytest.mark.parametrize("allow_code", [False, True])
async def test_groups_notes_and_causes_arrive_whole(allow_code):
    service = aiorpc.Service()
    service.expose(raise_group)
    async with (
        aiorpc.serve(service) as server,
        aiorpc.connect(server.address, allow_code=allow_code) as client,
    ):
        with pytest.raises(ExceptionGroup) as caught:  # noqa: F821
            await client.call("raise_group")
    group = caught.value
    member, inner = group.exceptions
    assert (group.message, group.__notes__, member.__notes__) == (
        "outer",
        ["of the group"],
        ["of the member"],
    )
    assert (repr(member), type(member.__context__)) == ("KeyError('key')", ValueError)
    assert list(map(type, inner.exceptions)) == [
        FileNotFoundError,
        Custom if allow_code else aiorpc.RemoteError,
    ]
    assert repr(group.__cause__.__cause__) == "TypeError('the cause')"


async def test_an_endless_chain_of_causes_is_cut(workers):
    def fail():
        errors = [ValueError("x" * 30_000) for _ in range(500)]
        for error, cause in zip(errors, errors[1:] + errors[:1], strict=True):
            error.__cause__ = cause
        raise errors[0]

    with pytest.raises(ValueError, match="xxx") as caught:
        await workers[0].call(fail)
    assert type(caught.value.__cause__.__cause__) is ValueError


async def test_a_call_that_moves_takes_the_variables_of_its_own_moment_or_fails(workers):
    async with aiorpc.serve(aiorpc.Service(), allow_code=True, token="t") as server:
        gone = await aiorpc.connect(server.address, allow_code=True, token="t")
        async with aiorpc.pool([gone], connect_timeout=30) as pool:
            await gone.close()
            calls, config = [], {}
            for i in range(3):
                calls.append(pool.call(lambda: i))  # noqa: B023
            stale = pool.call(lambda: config)
            config["changed"] = True
            await pool.update(workers)
            assert await asyncio.gather(*calls) == [0, 1, 2]
            with pytest.raises(aiorpc.Disconnected) as caught:
                await stale
    assert not caught.value.maybe_ran
