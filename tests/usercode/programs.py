"""Generated programs: a script and some modules, whose pieces each give a number and use earlier ones."""

import itertools
import re
from dataclasses import dataclass, replace

MODULES = ("low", "middle", "high")
SCRIPT = len(MODULES)

# For each kind of piece: its source, how to get its number, and how the application may change it.
# `@` is its name, `N` its own number, `USES` the sum of the pieces that it uses, and `NEW` the change's.
KINDS = {
    "constant": ("@ = N", "@", "@ = NEW"),
    "computed": ("@ = abs(N + USES)", "@", "@ = NEW"),
    "table": ("@ = {'n': [N], 1: None}", "@['n'][0]", "@['n'][0] = NEW"),
    "namespace": ("@ = types.SimpleNamespace(n=N + USES)", "@.n", "alias = @; alias.n = NEW"),
    "setting": ("@_n = N\ndef @(): return @_n\ndef @_set(n):\n global @_n\n @_n = n", "@()", "@_set(NEW)"),
    "helper": ("def @():\n DOC\n return N + USES", "@()", "@ = lambda: NEW"),
    "default": ("def @(n=N):\n DOC\n return n + USES", "@()", "@.__defaults__ = (NEW,)"),
    "lambda": ("@ = lambda: N + USES", "@()", "@ = lambda: NEW"),
    "comprehension": ("def @(): return sum(N + USES for _ in range(2))", "@()", None),
    "closure": ("def @_make(n):\n DOC\n return lambda: n + USES\n@ = @_make(N)", "@()", "@ = @_make(NEW)"),
    "partial": ("@ = functools.partial(lambda n: n + USES, N)", "@()", None),
    "container": ("@ = {'f': [lambda: N + USES]}", "@['f'][0]()", "@['f'].insert(0, lambda: NEW)"),
    "decorated": (
        "def @_by(n): return lambda f: functools.wraps(f)(lambda: n + f())\n"
        "%@_by(N)\ndef @():\n DOC\n return USES",
        "@()",
        None,
    ),
    "decorator class": (
        "class @_by:\n def __init__(self, f): self.f = f\n def __call__(self): return self.f() + N\n"
        "%@_by\ndef @(): return USES",
        "@()",
        "@.f = lambda: NEW",
    ),
    "cached": ("%functools.cache\ndef @():\n DOC\n return N + USES", "@()", None),
    "memo": (
        "@_seen = {}\ndef @(k):\n if k not in @_seen:\n  @_seen[k] = N + USES\n return @_seen[k]",
        "@(1)",
        None,
    ),
    "registry": (
        "@ = {}\ndef @_add(f): @['f'] = f; return f\n%@_add\ndef @_first(): return N + USES",
        "@['f']()",
        "@_add(lambda: NEW)",
    ),
    "class": (
        "class @:\n DOC\n n = N\n def get(self):\n  DOC\n  return self.n + USES",
        "@().get()",
        "@.n = NEW",
    ),
    "inherited": (
        "class @_base:\n %property\n def n(self): return N + USES\n"
        "class @(@_base):\n %classmethod\n def get(cls): return cls().n",
        "@.get()",
        "@_base.n = NEW",
    ),
    "instance": (
        "%dataclasses.dataclass\nclass @_kind:\n DOC\n n: int = N\n"
        " def get(self): return self.n + USES\n@ = @_kind()",
        "@.get()",
        "@.n = NEW",
    ),
    "enum": (
        "class @(enum.Enum):\n A = N, 1\n def __init__(self, n, _): self.n = n\n"
        " def get(self): return self.n + USES",
        "@.A.get()",
        None,
    ),
}
EMPTYING = {"cached": "@.cache_clear()", "memo": "@_seen.clear()"}
WAYS = ("attribute", "from", "inside")


@dataclass(frozen=True)
class Piece:
    kind: str
    home: int
    number: int
    uses: tuple[tuple[int, str], ...]
    """Earlier pieces, each with the way in which it is imported."""
    change: int | None
    remark: str = ""


@dataclass(frozen=True)
class Program:
    pieces: tuple[Piece, ...]
    tasks: tuple[tuple[int, str], ...]
    """Each is a piece, and how a task gets to it."""

    def reaches(self, start):
        piece = self.pieces[start]
        used = piece.uses if "USES" in KINDS[piece.kind][0] else ()
        return {start}.union(*(self.reaches(index) for index, _ in used))

    def edited(self, index, **fields):
        return replace(
            self, pieces=tuple(replace(p, **fields) if i == index else p for i, p in enumerate(self.pieces))
        )

    def modules(self):
        return {name: self._source(home) for home, name in enumerate(MODULES)}

    def script(self):
        """Defines CALLS, a list of functions and their arguments, and `change()`."""
        lines = [self._source(SCRIPT), "import sys", "CALLS = []"]
        for index, way in self.tasks:
            imports, value = self._use(index, "from" if way == "argument" else way, SCRIPT)
            if way == "inside":
                lines += [f"def task():\n {imports}\n return {value}", "CALLS.append((task, ()))"]
            elif way == "argument":
                lines += [imports, f"CALLS.append((lambda p{index}: {value}, (p{index},)))"]
            else:
                lines += [imports, f"CALLS.append((lambda: {value}, ()))"]
        lines.append("def change():\n pass")
        for index, piece in enumerate(self.pieces):
            if piece.change is not None and (change := KINDS[piece.kind][2]):
                module = "" if piece.home == SCRIPT else MODULES[piece.home]
                lines.append(f" import {module}" if module else f" global p{index}")
                name = f"{module}.p{index}" if module else f"p{index}"
                lines.append(" " + change.replace("@", name).replace("NEW", str(piece.change)))
        # As any program must that changes what its caches were filled from.
        for index, piece in enumerate(self.pieces):
            if emptying := EMPTYING.get(piece.kind):
                module = "" if piece.home == SCRIPT else MODULES[piece.home]
                name = f"sys.modules[{module!r}].p{index}" if module else f"p{index}"
                lines.append(f" if {module or '__main__'!r} in sys.modules: {emptying.replace('@', name)}")
        return "\n".join(lines)

    def _source(self, home):
        lines = ["import dataclasses, enum, functools, types"]
        for index, piece in enumerate(self.pieces):
            if piece.home != home:
                continue
            values = ["0"]
            for used, way in piece.uses:
                imports, value = self._use(used, way, home)
                if way == "inside" and imports:
                    lines.append(f"def p{index}_get{used}():\n {imports}\n return {value}")
                    value = f"p{index}_get{used}()"
                else:
                    lines.append(imports)
                values.append(value)
            text = KINDS[piece.kind][0].replace("@", f"p{index}").replace("%", "@")
            text = text.replace("USES", " + ".join(values)).replace(
                "DOC", repr(piece.remark) if piece.remark else ""
            )
            lines += [f"# {piece.remark}"] * len(piece.remark) + [re.sub(r"\bN\b", str(piece.number), text)]
        return "\n".join(lines) + "\n"

    def _use(self, index, way, home):
        piece, value = self.pieces[index], KINDS[self.pieces[index].kind][1]
        if piece.home == home:
            return "", value.replace("@", f"p{index}")
        module = MODULES[piece.home]
        if way == "from":
            return f"from {module} import p{index}", value.replace("@", f"p{index}")
        return f"import {module}", value.replace("@", f"{module}.p{index}")


def program_from(random):
    homes = sorted(random.choices(range(SCRIPT + 1), k=random.randint(8, 20)))
    numbers = itertools.count(100, 37)
    pieces = []
    for index, home in enumerate(homes):
        uses = [
            (used, random.choice(WAYS))
            for used in random.sample(range(index), min(index, random.randint(0, 3)))
        ]
        change = next(numbers) if random.random() < 0.3 else None
        pieces.append(Piece(random.choice(list(KINDS)), home, next(numbers), tuple(uses), change))
    return Program(
        tuple(pieces), tuple((index, random.choice([*WAYS, "argument"])) for index in range(len(pieces)))
    )
