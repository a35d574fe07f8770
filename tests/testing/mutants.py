"""How many of mutmut's changes to `actors/` and `statemachine/` the race explorer notices: `make mutants`.

The mutants are mutmut's, from all its operators. Its runner is not used, since that leaves out tables and
decorated classes, and runs the whole search for each mutant. Here the examples of one seeded `explore()` are
traced once, and a mutant gets only those that reach its line, the most unusual first.

Survivors are printed. `equivalent_mutants.txt` has those that were read and found to change nothing.
"""

import argparse
import ast
import importlib.machinery
import os
import random
import resource
import signal
import sys
import zlib
from collections import Counter, defaultdict
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import hypothesis.strategies  # noqa: F401 (once, and not for each mutant)
import libcst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

ROOT = Path(__file__).resolve().parents[2]
FILES = sorted(path for folder in ("actors", "statemachine") for path in (ROOT / folder).rglob("*.py"))
EQUIVALENT = Path(__file__).with_name("equivalent_mutants.txt")
SECONDS_FOR_AN_EXAMPLE = 5  # of CPU time, after which a mutant counts as looping
FAILING = (None, 0)  # in place of a file and a line
MOST_BYTES = 2**31


class Mutant(NamedTuple):
    path: Path
    first: int
    last: int
    """The lines of the changed expression."""
    source: str
    name: str


class Finder(libcst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self):
        self.found, self.scope = [], []

    def on_visit(self, node):
        if isinstance(node, libcst.Annotation | libcst.Import | libcst.ImportFrom):
            return False  # which mutmut leaves alone too
        if isinstance(node, libcst.FunctionDef | libcst.ClassDef):
            self.scope.append(node.name.value)
        for kind, _, operator in mutation_operators:
            for changed in operator(node) if isinstance(node, kind) else ():
                self.found.append(
                    (node, changed, self.get_metadata(PositionProvider, node), ".".join(self.scope))
                )
        return True

    def on_leave(self, node):
        if isinstance(node, libcst.FunctionDef | libcst.ClassDef):
            self.scope.pop()


def all_mutations():
    for path in FILES:
        wrapper, finder = MetadataWrapper(libcst.parse_module(path.read_text())), Finder()
        wrapper.visit(finder)
        yield from ((path, wrapper.module, *each) for each in finder.found)


def made(path, module, node, changed, place, scope):
    """Name a mutant by what it changes, and not by its line, so that the name outlives other edits."""
    source = module.deep_replace(node, changed).code
    old, new = module.code.splitlines(), source.splitlines()
    start = next(at for at, lines in enumerate(zip(old, new, strict=False)) if lines[0] != lines[1])
    after = next(
        (at for at in range(1, min(len(old), len(new)) - start) if old[-at] != new[-at]), len(new) - start
    )
    shown = " ".join(line.partition("  #")[0].strip() for line in new[start : len(new) - after + 1])
    name = f"{path.relative_to(ROOT)} {scope}: {shown[:200] or f'without {old[start].strip()}'}"
    return Mutant(path, place.start.line, place.end.line, source, name)


def run_example(seeds):
    from policies import AtMost, FairShare

    from callsheet.testing import FAULTS
    from callsheet.testing._simulator import drawing, schedules
    from callsheet.testing._simulator.subject import Subject
    from callsheet.testing._simulator.world import World

    # One example in eight is that of `explore(submitter=...)`, since only a subclass has groups.
    policy = {0: FairShare, 1: AtMost}.get(zlib.crc32(b"".join(seeds)) % 16)
    scenario_seed, schedule_seed = seeds
    scenario = drawing.scenario_from(scenario_seed, has_own_submitter=bool(policy))
    with World(scenario, Subject.of({"submitter": policy} if policy else {}, ())) as world:
        schedules.Schedule(schedule_seed).drive(world, FAULTS)


def examples(count, seed):
    from callsheet.testing._simulator import schedules, search

    drawn = []
    search.draw_examples(lambda *seeds: drawn.append(seeds), schedules.SEEDS, schedules.SEEDS, count, seed)
    return drawn


def traced(some):
    """Return the examples that reach each line."""
    import callsheet.testing._simulator.search  # noqa: F401

    reached, paths, lines = defaultdict(list), {}, set()

    def on_line(frame, event, _):
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        if name not in paths:
            paths[name] = path if (path := Path(name).resolve()) in FILES else None
        return paths[name] and on_line

    for seeds in some:
        sys.settrace(on_call)
        try:
            run_example(seeds)
        except Exception as error:
            print(f"The real code fails with the seeds {seeds}: {error}", flush=True)
            reached[FAILING].append(seeds)
            lines.clear()  # it would seem to kill every mutant
        sys.settrace(None)
        for name, line in lines:
            reached[paths[name], line].append(seeds)
        lines.clear()
    return reached


def examples_for(mutant, reached, everything):
    """Return those that reach its statement or, if that only runs as its module is imported, all."""
    tree = ast.parse(mutant.path.read_text())
    bodies = [node.body for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    if not any(body[0].lineno <= mutant.first <= body[-1].end_lineno for body in bodies):
        return everything
    statements = [
        n for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno <= mutant.first <= n.end_lineno
    ]
    for first in (mutant.first, max(node.lineno for node in statements)):
        lines = range(first, mutant.last + 1)
        if found := dict.fromkeys(each for line in lines for each in reached.get((mutant.path, line), ())):
            return list(found)
    return []


def rarity(reached):
    """Return, for each file, how unusual each example is: by that file's lines, and a little by all."""
    by_file, overall = defaultdict(Counter), Counter()
    for (path, _), some in reached.items():
        for seeds in some:
            by_file[path][seeds] += 1 / len(some)
    for scores in by_file.values():
        overall.update(scores)
    return {path: lambda seeds, own=by_file[path]: -own[seeds] - overall[seeds] / 50 for path in FILES}


def try_mutant(mutant, some):
    """In a process that has not imported callsheet. Return what killed it, or None."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    get_code = importlib.machinery.SourceFileLoader.get_code

    def get_mutated_code(loader, name):
        is_it = name.startswith("callsheet") and Path(loader.path).resolve() == mutant.path
        return compile(mutant.source, loader.path, "exec") if is_it else get_code(loader, name)

    def on_looping(*_):
        raise TimeoutError

    importlib.machinery.SourceFileLoader.get_code = get_mutated_code
    signal.signal(signal.SIGVTALRM, on_looping)
    try:
        import callsheet.testing._simulator.search  # noqa: F401

        for seeds in some:
            signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS_FOR_AN_EXAMPLE)
            run_example(seeds)
    except Exception as error:
        return getattr(error, "rule", "An exception outside any handler").partition(" (")[0]
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return None


def in_new_processes(function, arguments):
    with get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        return pool.starmap(function, arguments, chunksize=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=500, help="how many mutants to draw")
    parser.add_argument("--seed", type=int, default=0, help="for the sample")
    parser.add_argument("--examples", type=int, default=20_000, help="of the search")
    parser.add_argument("--most", type=int, default=1000, help="examples for one mutant")
    options = parser.parse_args()
    sys.dont_write_bytecode = True

    mutations = list(all_mutations())
    sample = random.Random(options.seed).sample(mutations, min(options.sample, len(mutations)))
    mutants = sorted(made(*each) for each in sample)
    (everything,) = in_new_processes(examples, [(options.examples, 0)])
    reached = defaultdict(list)
    for part in in_new_processes(
        traced, [(everything[at : at + 1000],) for at in range(0, len(everything), 1000)]
    ):
        for line, some in part.items():
            reached[line] += some

    failing = reached.pop(FAILING, [])
    everything = [seeds for seeds in everything if seeds not in failing]

    known = {line for line in EQUIVALENT.read_text().splitlines() if line and not line.startswith("#")}
    order = rarity(reached)
    given = [
        (each, sorted(examples_for(each, reached, everything), key=order[each.path])[: options.most])
        for each in mutants
    ]
    # Those that were read get a few examples too, in case the reading was wrong.
    killers = in_new_processes(
        try_mutant, [(each, some[:50] if each.name in known else some) for each, some in given]
    )
    alive = [(mutant, some) for (mutant, some), killer in zip(given, killers, strict=True) if killer is None]
    survivors = [(mutant, some) for mutant, some in alive if mutant.name not in known]
    for mutant, some in survivors:
        print(f"{len(some):5} {mutant.first:4} {mutant.name}")
    print("(The numbers are how many examples reached each, and its line.)\n")
    for killer, count in Counter(filter(None, killers)).most_common():
        print(f"{count:5} {killer}")
    killed = len(mutants) - len(alive)
    equivalent, share = len(alive) - len(survivors), killed / (killed + len(survivors))
    print(f"\nOf {len(mutants):,} mutants, out of {len(mutations):,}, {equivalent} are equivalent.")
    print(f"Of the others, {killed} were killed and {len(survivors)} survived: {share:.1%}.")
    if failing:
        sys.exit(f"{len(failing)} examples fail on the real code.")


if __name__ == "__main__":
    main()
