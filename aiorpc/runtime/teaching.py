"""What a call needs in order to name a script's code, and not carry it."""

from __future__ import annotations

from typing import Any

from aiorpc.codec import Encoded
from aiorpc.concurrency.future import add_listener
from aiorpc.protocol.message import Message
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.messages import to_message
from aiorpc.scripting.lessons import Teacher
from aiorpc.scripting.versions import reconcile, take_survey


class Syllabus:
    """A script's code and variables, as they were when a call was made."""

    def __init__(self, encoded: Encoded) -> None:
        """Adds to `encoded` what autograd has to know. May raise `CannotKeep`."""
        self._size = encoded.size
        survey = self._survey = take_survey(encoded.definitions)
        versions = self._versions = reconcile(survey)
        self._kept = [versions[id(root)] for root in survey.roots]
        self._kept += [versions[variable.key] for variable in survey.variables]
        self.fields: dict[str, Any] = {"kept": [version.number for version in self._kept]}
        if survey.differentiable:
            self._kept += (linked := [versions[sight.key] for sight in survey.differentiable])
            self.fields["linked"] = [version.number for version in linked]
            encoded.differentiable += [sight.target for sight in survey.differentiable]
        encoded.kept_refs = survey.refs

    def teach(self, connection: Connection, message: Message) -> None:
        teacher = connection.teacher or _new_teacher(connection)
        lesson = teacher.teach(self._survey, self._versions, connection.sending)
        message.size = self._size + (0 if lesson is None else lesson.size)  # Both count against the limits.
        message.kept, message.lessons = self._kept, teacher.unsent(self._kept)

    def is_still_true(self) -> bool:
        """Whether another worker can be taught the same. A variable may have got a new value since."""
        return self._survey.is_unchanged()


def _new_teacher(connection: Connection) -> Teacher:
    fresh = Teacher(connection.endpoint.script, to_message, connection.outbox.release_kept)
    teacher = vars(connection).setdefault("teacher", fresh)  # In one step, since threads may race.
    add_listener(connection.ended, lambda _: teacher.close())
    return teacher
