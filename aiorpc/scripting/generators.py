"""The random generators of `random`, NumPy and torch, behind one set of functions."""

from __future__ import annotations

import pickle
import random
from typing import Any

import numpy as np

from aiorpc.lazy import imported, torch
from aiorpc.scripting import digests

_WORDS = 624  # Of a Mersenne Twister, whose position starts at their end.
_FIRST_WORD_AFTER_A_LONG_SEED = 1 << 31


def kinds() -> tuple[type, ...]:
    of_numpy = np.random.Generator, np.random.RandomState, np.random.BitGenerator
    return random.Random, *of_numpy, *([torch.Generator] if imported("torch") else [])


def is_generator(value: Any) -> bool:
    return issubclass(type(value), kinds()) and not isinstance(value, random.SystemRandom)


def core_of(generator: Any) -> Any:
    """The object that has a generator's state. The functions below take that object."""
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def parts_of(generator: Any) -> list[Any]:
    """The bit generator and the seed sequence inside one of NumPy's, which are pickled with it."""
    if isinstance(generator, np.random.RandomState):
        inner = [each for each in generator.__reduce__()[1] if is_generator(each)]
        return [*inner, *(part for each in inner for part in parts_of(each))]
    return [getattr(generator, "seed_seq", None)] if isinstance(generator, np.random.BitGenerator) else []


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator | np.random.SeedSequence):
        return generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy().tobytes()


def digest_of(generator: Any) -> int:
    """A digest of a generator's state, small enough for a seed."""
    return int.from_bytes(digests.digest(pickle.dumps(_state_of(generator)))[:7], "little")


def is_newly_seeded(generator: Any) -> bool:
    """Whether nothing has been drawn since it was given a seed."""
    state = _state_of(generator)
    if isinstance(state, bytes):
        return state == _state_of(torch.Generator(generator.device).manual_seed(generator.initial_seed()))
    if isinstance(state, tuple):
        return (state[1][0], state[1][-1]) == (_FIRST_WORD_AFTER_A_LONG_SEED, _WORDS)
    if state["bit_generator"] != "MT19937" or state["state"]["pos"] != _WORDS:
        return False
    words = state["state"]["key"]
    after_short_seed = _state_of(np.random.RandomState(words[0]))["state"]["key"]
    return words[0] == _FIRST_WORD_AFTER_A_LONG_SEED or np.array_equal(words, after_short_seed)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        with generator.lock:  # Unlike `state`, this covers the seed sequence, from which `spawn` derives.
            copy_state(type(generator)(seed), generator)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(seed, 1 << 32))
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def reseed_defaults(number: int) -> None:
    """Derives new seeds for the process's own generators from their states and the number."""
    random.seed(random.getrandbits(64) + number)
    np.random.seed([*np.random.randint(1 << 31, size=2), number % (1 << 32)])
    if imported("torch"):
        torch.manual_seed(int(torch.randint(1 << 62, (), device="cpu")) + number)


def copy_state(source: Any, target: Any) -> None:
    if isinstance(source, np.random.BitGenerator | np.random.RandomState | random.Random):
        target.__setstate__(source.__getstate__())
    else:
        target.set_state(source.get_state())
