"""Runs `aiorpc worker` as a process."""

import contextlib
import subprocess
import sys
import tempfile

from tests.support import PATIENCE, ROOT, child_environment


class Daemon:
    def __init__(self, process, stderr):
        self.process = process
        self._stderr = stderr
        line = process.stdout.readline()
        assert line.startswith("listening on "), (line, self.outcome())
        self.address = line.removeprefix("listening on ").strip()

    def outcome(self):
        """Waits for the exit, and returns its status and all of stderr."""
        status = self.process.wait(PATIENCE)
        self._stderr.seek(0)
        return status, self._stderr.read()


@contextlib.contextmanager
def daemon(*arguments, cwd=ROOT, command=(sys.executable, "-m", "aiorpc"), **environment):
    """If the test leaves it running, SIGTERM must end it with 0."""
    with (
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(
            [*command, "worker", *arguments],
            cwd=cwd,
            env=child_environment(**{"AIORPC_LISTEN": ":0", **environment}),
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        ) as process,
    ):
        try:
            running = Daemon(process, stderr)
            yield running
            if process.returncode is None:
                process.terminate()
                status, errors = running.outcome()
                assert status == 0, errors
        finally:
            process.kill()
