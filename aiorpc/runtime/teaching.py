"""Lets a message name a script's code, in place of carrying it."""

from __future__ import annotations

from aiorpc.concurrency.future import add_listener
from aiorpc.protocol.message import Message
from aiorpc.runtime.connection import Connection
from aiorpc.runtime.messages import to_message
from aiorpc.scripting.lessons import Syllabus, Teacher


def teach(connection: Connection, syllabus: Syllabus, message: Message) -> None:
    teacher = connection.teacher or _new_teacher(connection)
    message.kept = syllabus.kept
    message.lessons, size = teacher.teach(syllabus, connection.sending)
    message.size += size  # So that it counts against the worker's limits.


def _new_teacher(connection: Connection) -> Teacher:
    fresh = Teacher(to_message, connection.outbox.release_kept)
    teacher = vars(connection).setdefault("teacher", fresh)  # In one step, since threads may race.
    add_listener(connection.ended, lambda _: teacher.close())
    return teacher
