import re
import runpy

import pytest

from tests.support import ROOT


async def test_two_workers_follow_the_loss_curve_of_one_process(workers, capsys):
    example = runpy.run_path(str(ROOT / "docs/examples/digits_data_parallel.py"))
    await example["train"](workers[:2])
    output = capsys.readouterr().out

    def columns(name):
        rows = re.findall(rf"{name} (\S+) on the workers, (\S+) in one process", output)
        return [[float(each) for each in column] for column in zip(*rows, strict=True)]

    losses, local_losses = columns("loss")
    assert len(losses) == 60
    assert losses == pytest.approx(local_losses, abs=1e-8)
    assert losses[-1] < losses[0] / 10
    accuracies, local_accuracies = columns("accuracy")
    assert accuracies == local_accuracies
    assert accuracies[-1] > 0.95
