"""The program in `torch_rpc.py`, with nothing changed but its imports."""

from pathlib import Path

_program = Path(__file__).with_name("torch_rpc.py")
_source = _program.read_text().replace("from torch.distributed", "from aiorpc.compat")
exec(compile(_source, _program, "exec"), globals())
