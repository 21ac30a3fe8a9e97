"""Runs one target under atheris; see scripts/fuzz."""

import asyncio
import gc
import inspect
import sys
import warnings
from pathlib import Path
from random import Random

import atheris
import torch

with atheris.instrument_imports(include=["aiorpc"]):
    from tests.fuzzing import frames, lessons, sessions, stock, values
    from tests.fuzzing.mutations import pack, unpack

TARGETS = {"values": values, "frames": frames, "lessons": lessons, "sessions": sessions, "stock": stock}


def main(name, folder, *arguments):
    target, loop = TARGETS[name], asyncio.new_event_loop()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()

    def finish(result):
        return loop.run_until_complete(result) if inspect.iscoroutine(result) else result

    def mutate(data, max_size, seed):
        random, parts = Random(seed), unpack(data)
        for _ in range(random.choice([1, 1, 1, 2, 3])):
            parts = target.mutate(random, parts)
        return mutated if len(mutated := pack(parts)) <= max_size else data

    corpus = Path(folder, "corpus")
    corpus.mkdir(parents=True, exist_ok=True)
    for number, parts in enumerate(finish(target.seeds())):
        (corpus / f"seed-{number}").write_bytes(pack(parts))
    settings = [
        f"-artifact_prefix={folder}/",
        "-max_len=32768",
        "-timeout=120",
        "-rss_limit_mb=2048",
        "-print_final_stats=1",
    ]
    to_replay = [each for each in arguments if not each.startswith("-")]
    command = [sys.argv[0], *settings, *arguments, *([] if to_replay else [str(corpus)])]
    checker = getattr(target, "checker", None) and target.checker()
    check = finish(checker.__aenter__()) if checker else target.check
    atheris.Setup(command, lambda data: finish(check(unpack(data))), custom_mutator=mutate)
    atheris.Fuzz()


main(*sys.argv[1:])
