"""An option is declared once, and works wherever a worker or a client is made."""

import dataclasses
import inspect

import pytest
import torch

import aiorpc
from aiorpc.cli import main
from aiorpc.config import ConnectOptions, PoolOptions, ServeOptions


def names_of(options):
    return {field.name for field in dataclasses.fields(options)}


@pytest.mark.parametrize(
    ("function", "options"),
    [(aiorpc.serve, ServeOptions), (aiorpc.connect, ConnectOptions), (aiorpc.pool, PoolOptions)],
)
def test_signatures_show_every_option_and_refuse_others(function, options):
    assert set(list(inspect.signature(function).parameters)[1:]) == names_of(options)
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) .*'colour'"):
        function(None, colour="red")


def test_each_option_of_serve_has_a_flag(capsys, monkeypatch):
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    with pytest.raises(SystemExit):
        main(["worker", "--help"])
    text = capsys.readouterr().out
    assert [
        name for name in names_of(ServeOptions) - {"limits"} if f"--{name.replace('_', '-')}" not in text
    ] == []


async def operators_seen_by(client):
    async with aiorpc.profile(operators=True) as profile:
        await client.call("neg", torch.ones(1))
    return {operator.name for event in profile.events() for operator in event.operators}


async def test_spawn_and_join_pass_options_on(tmp_path):
    service = aiorpc.Service()
    service.expose(torch.neg, name="neg")
    options = {"allow_code": False, "profile_operators": True}
    async with aiorpc.spawn(1, service, **options) as (worker,):
        assert "aten::neg" in await operators_seen_by(worker)
    async with aiorpc.join(
        "a", service, rank=0, world_size=1, init_method=f"file://{tmp_path}/store", **options
    ) as group:
        assert "aten::neg" in await operators_seen_by(group["a"])
