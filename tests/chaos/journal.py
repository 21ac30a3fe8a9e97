"""Evidence that outlives the process that wrote it."""

import logging
import os
from pathlib import Path

import numpy as np


class Journal:
    """Each record is one append, so processes can share the files and be killed at any point."""

    def __init__(self, folder, author="the cluster"):
        self.folder = Path(folder)
        self._author = author
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        self._files = {name: os.open(self.folder / name, flags) for name in ("ran", "never_ran", "problems")}

    def close(self):
        for descriptor in self._files.values():
            os.close(descriptor)

    def ran(self, ticket):
        """A handler has begun the call that carries `ticket`."""
        os.write(self._files["ran"], ticket.to_bytes(8, "little"))

    def never_ran(self, ticket):
        """The call's error said that it is safe to retry."""
        os.write(self._files["never_ran"], ticket.to_bytes(8, "little"))

    def problem(self, text):
        os.write(self._files["problems"], f"{self._author}: {text}\0".encode(errors="replace"))

    def note_logged_errors(self):
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self.problem(f"logged: {handler.format(record)}")
        logging.getLogger().addHandler(handler)

    def stacks_file(self, pid):
        return os.open(self.folder / f"stacks-{pid}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def stacks(self, pid):
        path = self.folder / f"stacks-{pid}"
        return path.read_text() if path.exists() else ""

    def tickets(self, name):
        return np.fromfile(self.folder / name, dtype="<u8")

    def problems(self):
        return (self.folder / "problems").read_text().split("\0")[:-1]

    def audit(self):
        """Compares what ran with what callers were told."""
        tickets, counts = np.unique(self.tickets("ran"), return_counts=True)
        if twice := int((counts > 1).sum()):
            self.problem(f"{twice} calls ran more than once")
        if denied := len(np.intersect1d(tickets, self.tickets("never_ran"))):
            self.problem(f"{denied} calls ran although their errors had maybe_ran=False")
