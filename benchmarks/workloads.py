"""What every contender runs."""

import torch

MIB = 1 << 20
IN_FLIGHT = 1000
LEARNING_RATE = 0.01


def echo(value):
    return value


def pair(first, second, scale=1):
    """The shape of an everyday call."""
    return first, second


def call_of(row):
    """The function of a row, its arguments and its keywords."""
    value = payload(row)
    return (pair, (value, payload(row)), {"scale": 3}) if row.startswith("pair") else (echo, (value,), {})


def payload(row):
    if row == "500 x 4 KiB":
        return {f"layer{index}": torch.randn(1024) for index in range(500)}
    return torch.randn({"1 MiB": MIB // 4, "64 MiB": 16 * MIB}.get(row, 4))


def first_stage():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU())


def second_stage():
    return torch.nn.Linear(128, 10)


def batch():
    return torch.randn(32, 64), torch.randint(10, (32,))


def check_result(args, result):
    check_echo(args, result if len(args) > 1 else (result,))


def check_echo(sent, received):
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
