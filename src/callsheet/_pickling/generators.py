"""The kinds of random generators, and their states.

Copies of one generator give every task the same numbers. Comparing its state before and after a task shows
whether the task drew from it, so that only then is the user warned.
"""

import hashlib
import pickle

_KINDS = frozenset(
    {
        ("random", "Random"),
        ("numpy.random.mtrand", "RandomState"),
        ("numpy.random._generator", "Generator"),
        ("numpy.random", "RandomState"),
        ("numpy.random", "Generator"),
        ("torch._C", "Generator"),
    }
)


def is_generator_type(kind: type) -> bool:
    """By name, so that no library has to be imported for it."""
    names = {(base.__module__, base.__name__) for base in kind.__mro__}
    return not _KINDS.isdisjoint(names) and ("random", "SystemRandom") not in names


def state_of(generator: object) -> bytes:
    """Return a digest that is the same in any process while the generator would draw the same numbers."""
    if hasattr(generator, "initial_seed"):  # torch's, whose pickle holds an address
        state = generator.get_state().tolist()  # type: ignore[attr-defined]
    elif hasattr(generator, "getstate"):  # perhaps of a script's subclass, which plain pickle cannot find
        state = generator.getstate()
    else:
        state = generator
    return hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()
