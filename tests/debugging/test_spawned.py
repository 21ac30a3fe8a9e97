"""A spawned worker's logs, crashes and breakpoints."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import child_environment


def run(tmp_path, source, *args, typed=""):
    (script := tmp_path / "program.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, script, *args],
        input=typed,
        env=child_environment(),
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("start_method", ["spawn", "fork"])
def test_records_reach_each_handler_once(tmp_path, start_method):
    (tmp_path / "library.py").write_text(
        "import logging, sys\nlog = logging.getLogger('library')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))"
    )
    source = """
        import logging, sys, aiorpc, library
        logging.basicConfig(level=logging.INFO, format="%(levelname)s %(processName)s %(message)s")
        logging.getLogger("aiorpc").setLevel(logging.WARNING)

        def work():
            logging.debug("unheard")
            logging.info("%d%%", 50, extra={"lock": sys.stdin})
            library.log.info("twice?")
            try:
                {}["key"]
            except KeyError:
                logging.getLogger("job").exception("x" * 100_000)

        with aiorpc.spawn(2, start_method=sys.argv[1]) as workers:
            workers[1].call(work).wait()
    """
    done = run(tmp_path, source, start_method)
    lines = done.stderr.splitlines()
    assert lines[:2] == ["INFO worker1 [worker1] 50%", "INFO worker1 [worker1] twice?"]
    assert (lines[2], lines[-1]) == ("ERROR worker1 [worker1] " + "x" * 100_000, "KeyError: 'key'")
    assert done.stdout == "twice?\n"


def test_a_worker_may_set_up_its_own_logging_and_a_crash_shows_its_stack(tmp_path):
    source = """
        import contextlib, ctypes, logging, aiorpc
        (log := logging.getLogger("job")).addHandler(logging.StreamHandler())

        def read_nothing():
            log.warning("for the script")
            logging.basicConfig(level=logging.INFO, format="own %(message)s")
            log.info("line")
            ctypes.string_at(0)

        with aiorpc.spawn(1) as (worker,), contextlib.suppress(aiorpc.Disconnected):
            worker.call(read_nothing).wait()
    """
    said = run(tmp_path, source).stderr
    assert "[worker0] for the script\n" in said and "[worker0] line\n" in said
    assert "own line\n" in said and "in read_nothing" in said


def test_a_stuck_handler_holds_up_no_call_and_no_news_of_a_death(tmp_path):
    source = """
        import io, logging, os, sys, threading, numpy, aiorpc
        released, losses, sys.stdout = threading.Event(), [], io.StringIO()

        class Stuck(logging.Handler):
            def emit(self, record):
                released.wait()
                losses.append(record.loss)

        logging.getLogger("job").addHandler(Stuck())
        with aiorpc.spawn(1) as (worker,):
            for _ in range(2):
                worker.call(logging.getLogger("job").error, "", extra={"loss": numpy.float32(2)}).wait()
            try:
                worker.call(os._exit, 3).wait()
            except aiorpc.Disconnected as error:
                print(error, file=sys.stderr)
            released.set()
        assert losses == [2.0, 2.0], losses
    """
    assert "exited with code 3" in run(tmp_path, source).stderr


def test_breakpoints_take_turns_at_the_callers_terminal_and_are_not_frozen_peers(tmp_path):
    source = """
        import aiorpc

        def work(n):
            breakpoint()
            return n

        async def on_the_loop(n):
            breakpoint()
            return n

        with aiorpc.spawn(2, limits=aiorpc.Limits(peer_timeout=1)) as workers:
            print("sum", sum(call.wait() for call in [each.call(work, 21) for each in workers]))
            print("result", workers[0].call(on_the_loop, 5).wait())
        print(input())
    """
    typed = "p n * 3\nc\n" * 2 + "import time; time.sleep(3)\nc\nthe script's own\n"
    printed = run(tmp_path, source, typed=typed).stdout
    assert "(worker0 Pdb) 63\n" in printed and "(worker1 Pdb) 63\n" in printed and "sum 42\n" in printed
    assert printed.endswith("result 5\nthe script's own\n")
