"""Tasks that the progress bar counts on before they exist. It is apart so that `map` need not import rich."""

from dataclasses import dataclass


@dataclass(eq=False)
class Announced:
    """How many items a `map` has yet to spawn."""

    items: int
