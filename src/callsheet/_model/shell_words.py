"""What a shell would make of a line's words, as far as that can be told without running it."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

from callsheet._model.files import is_pattern

LONGEST_PATH = 4095  # Linux's limit
MOST_EXPANSIONS = 256  # of one word, since this runs on the application's loop
SHELL = re.compile(r"(?:a|ba|da|k|z|c|tc)?sh")

_TAKES_A_VALUE = re.compile(r"[-+]\w*[oO]|--rcfile|--init-file")
_QUOTED = re.compile(r"""\\.|'[^']*+'|"(?:[^"\\]|\\.)*+\"""", re.S)
_VARIABLE = re.compile(r"\$(\w+|\{\w+\})")
_BRACES = re.compile(r"(?<!\$)\{(?:(\d{1,9})\.\.(\d{1,9})|([^{},'\"\\]*+,[^{}'\"\\]*+))\}")


def shell_lines_in(argv: Sequence[str]) -> Iterator[int]:
    """Yield the position of each word that a shell will read as text, also after `env` or `srun`."""
    for at, word in enumerate(argv):
        if not (word.endswith("sh") and SHELL.fullmatch(os.path.basename(word))):
            continue
        has_c = False
        at += 1
        while at < len(argv) and argv[at].startswith(("-", "+")):
            has_c = has_c or ("c" in argv[at] and not argv[at].startswith("--"))
            at += 2 if _TAKES_A_VALUE.fullmatch(argv[at]) else 1
        if has_c and at < len(argv):
            yield at


def unquoted(token: str) -> str:
    if len(token) > LONGEST_PATH or not _QUOTED.search(token):
        return token
    return "".join(shlex.split(token))


def is_globbed(token: str, word: str) -> bool:
    """Whether a token's word has wildcards that are outside its quotes, or that a variable has brought."""
    return is_pattern(word) and (is_pattern(_QUOTED.sub("", token)) or not is_pattern(token))


def expansions(token: str, inherited: Mapping[str, str], assigned: Mapping[str, list[str]]) -> list[str]:
    """Return the words that a token may become. A loop's variable is `assigned` all its values at once."""
    if len(token) > LONGEST_PATH:
        return [token]
    words = [unquoted(token)]
    if "{" in token and "{" in _QUOTED.sub("", token):
        words += _with_braces(words[0])  # the word itself stays, since only some shells expand them
    if "$" in token and not token.startswith("'"):
        filled = (each for word in words for each in _with_variables(word, inherited, assigned))
        words = [word for word in islice(filled, MOST_EXPANSIONS) if len(word) <= LONGEST_PATH]
    return [os.path.expanduser(word) for word in words] if token.startswith("~") else words


def _with_braces(word: str) -> Iterator[str]:
    choices: list[Sequence[str]] = []
    end = 0
    for found in _BRACES.finditer(word):
        first, last, listed = found.groups()
        choices += [word[end : found.start()]], listed.split(",") if listed else _counted(first, last)
        end = found.end()
    return map("".join, islice(product(*choices, [word[end:]]), MOST_EXPANSIONS if choices else 0))


def _counted(first: str, last: str) -> list[str]:
    is_padded = any(len(each) > 1 and each.startswith("0") for each in (first, last))
    low, high = sorted((int(first), int(last)))
    numbers = range(low, high + 1)[:MOST_EXPANSIONS]
    return [str(number).zfill(is_padded * max(len(first), len(last))) for number in numbers]


def _with_variables(
    word: str, inherited: Mapping[str, str], assigned: Mapping[str, list[str]]
) -> Iterator[str]:
    parts = _VARIABLE.split(word)  # text and names by turns
    choices = {
        part: assigned.get(name := part.strip("{}")) or [inherited.get(name, f"${part}")]
        for part in parts[1::2]
    }
    for chosen in product(*choices.values()):
        values = dict(zip(choices, chosen, strict=True))
        yield "".join(values[part] if at % 2 else part for at, part in enumerate(parts))
