"""Which module, microbatch and operator went wrong, or took the time."""

import json

import pytest
import torch
from torch import nn

import aiorpc
from aiorpc.nn import Pipeline, RemoteModule, split

pytestmark = pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected in")


class Picky(nn.Linear):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        return super().forward(x)


class Root(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * 0).sqrt()


def placed(workers, last=Picky):
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), last(2, 2)))
    return split(model, {"0": workers[0], "1": workers[1]}).wait()


def mean(output, target):
    return output.mean()


def test_an_error_names_the_innermost_module_and_the_microbatch(plain_workers):
    model, x = placed(plain_workers), torch.ones(4, 2)
    x[2] = torch.nan
    with pytest.raises(ValueError) as raised:
        model(x)
    assert raised.value.__notes__ == ["in the module 1.1 (Picky)"]
    with pytest.raises(ValueError) as raised:
        Pipeline(model, microbatches=4).forward_backward(x, target=x, loss_fn=mean).wait()
    assert raised.value.__notes__ == [
        "in the module 1.1 (Picky) of Sequential",
        "in the forward of microbatch 2, on stage 1",
    ]


def test_a_profile_names_modules_and_has_a_row_for_each_stage(plain_workers, tmp_path):
    model, x = placed(plain_workers), torch.ones(4, 2)
    with aiorpc.profile() as profile:
        model(x)
    assert [each.name for event in profile.events() for each in event.sections] == ["0", "1"]
    with aiorpc.profile() as profile:
        Pipeline(model, microbatches=2).forward_backward(x, target=x, loss_fn=mean).wait()
    profile.export_chrome_trace(tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for stage in ("stage 0", "stage 1"):
        (row,) = (each["tid"] for each in entries if each["ph"] == "M" and each["args"]["name"] == stage)
        names = [each["name"] for each in entries if each["ph"] == "X" and each["tid"] == row]
        assert sorted(names) == ["backward 0", "backward 1", "forward 0", "forward 1"]


@pytest.mark.parametrize("kind", ["remote", "split", "pipeline"])
def test_anomaly_detection_reaches_workers_and_ends_with_its_block(plain_workers, kind):
    x, model = torch.ones(4, 2), placed(plain_workers, Root)
    remote = RemoteModule.create(plain_workers[1], Root, (2, 2)).wait()
    step = {
        "remote": lambda: remote(x).wait().sum().backward(),
        "split": lambda: model(x).sum().backward(),
        "pipeline": lambda: (
            Pipeline(model, microbatches=2).forward_backward(x, target=x, loss_fn=mean).wait()
        ),
    }[kind]
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"MulBackward0.*nan"):
        step()
    with torch.autograd.detect_anomaly(check_nan=False):
        step()
    step()
    assert not any(each.call(torch.is_anomaly_enabled).wait() for each in plain_workers)
