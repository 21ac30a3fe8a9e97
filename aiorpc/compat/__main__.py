"""usage: python -m aiorpc.compat (SCRIPT | -m MODULE) [ARGUMENTS]

Runs a program, and the Python processes that it starts, with aiorpc in place of torch's RPC.
"""

import os
import sys
from pathlib import Path


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]) or not arguments:
        print(__doc__, end="", file=sys.stdout if arguments else sys.stderr)
        raise SystemExit(0 if arguments else 2)
    startup = str(Path(__file__).with_name("startup"))
    paths = [startup, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
    os.execve(sys.executable, [sys.executable, *arguments], environment)


if __name__ == "__main__":
    main(sys.argv[1:])
