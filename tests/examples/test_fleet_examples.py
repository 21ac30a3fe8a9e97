import json
import re
import runpy
import sys

import pytest
import torch
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from sklearn.datasets import load_digits

from tests.support import PATIENCE, ROOT, child_environment

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture
def kernel(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "k.json"))
    manager._kernel_spec = KernelSpec(
        argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    )
    environment = child_environment(IPYTHONDIR=str(tmp_path))
    del environment["PYTEST_CURRENT_TEST"]  # Under pytest, the kernel would treat its output differently.
    manager.start_kernel(env=environment, cwd=tmp_path)
    client = manager.client()
    client.start_channels()

    def run(source, interrupt_at=None):
        """Returns what the cell shows."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(
                content.get("text") or content.get("ename") or content.get("data", {}).get("text/plain", "")
            )
            if interrupt_at is not None and interrupt_at in shown[-1]:
                manager.interrupt_kernel()

        client.execute_interactive(source, output_hook=show, timeout=2 * PATIENCE, stop_on_error=False)
        return "".join(shown)

    try:
        client.wait_for_ready(PATIENCE)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def test_the_notebook_runs_with_an_edit_and_an_interrupt(kernel):
    cells = json.loads((EXAMPLES / "notebook.ipynb").read_text())["cells"]
    start, define, call, fail, wait, mapping, close = (
        "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"
    )
    assert kernel(start) + kernel(define) == ""
    assert kernel(call) == "building the model\n[2, 2, 2]"
    assert kernel(call) == "[2, 2, 2]"
    assert kernel(define.replace("(4, 2)", "(4, 3)")) + kernel(call) == "building the model\n[3, 3, 3]"
    assert "return model(x).shape[-1]" in kernel(fail)
    assert re.fullmatch(r"waiting for a minute\n?(CancelledError|KeyboardInterrupt)", kernel(wait, "waiting"))
    assert kernel(mapping) == "[0, 1, 4, 9, 16, 25, 36, 49]\n"
    assert kernel(call) == "[3, 3, 3]"
    assert kernel(close) + kernel("workers.exit_codes") == "[0, 0]"


def test_batch_inference_loses_nothing_to_a_killed_worker(capsys, caplog):
    example = runpy.run_path(str(EXAMPLES / "batch_inference.py"), run_name="__main__")
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    correct = (torch.cdist(images, example["load_model"]()).argmin(1) == labels).sum()
    assert capsys.readouterr().out == f"classified 1797 images, {correct} of them correctly\n"
    assert "worker0 was killed by SIGKILL" in caplog.text
