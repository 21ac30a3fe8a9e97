"""What every contender runs."""

import os

import torch

from benchmarks import harness

DEVICE = os.environ.get(harness.DEVICE_VARIABLE, "cpu")
DEVICE_MAP = {} if DEVICE == "cpu" else {DEVICE: DEVICE}
MIB = 1 << 20
IN_FLIGHT = 1000
LEARNING_RATE = 0.01


def repetitions(*args):
    """Each includes the work that it has queued on the device."""
    for _ in harness.repetitions(*args):
        yield
        if DEVICE_MAP:
            torch.accelerator.synchronize()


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
        return {f"layer{index}": torch.randn(1024, device=DEVICE) for index in range(500)}
    return torch.randn({"1 MiB": MIB // 4, "64 MiB": 16 * MIB}.get(row, 4), device=DEVICE)


def first_stage():
    return torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU()).to(DEVICE)


def second_stage():
    return torch.nn.Linear(128, 10).to(DEVICE)


def batch():
    return torch.randn(32, 64, device=DEVICE), torch.randint(10, (32,), device=DEVICE)


def check_result(args, result):
    check_echo(args, result if len(args) > 1 else (result,))


def check_echo(sent, received):
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
