"""Printing what tasks wrote without letting it command the terminal.

A task's name, message or output can hold escape sequences that move the cursor or clear the screen. So such
text goes through `harmless` before it is shown. Only a task's own output is passed on as it is.
"""

import re

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Drop colour codes, and spell out every other control character but tab and newline."""
    plain = _COLOUR_CODE.sub("", text)
    return _CONTROL.sub(lambda found: f"\\x{ord(found.group()):02x}", plain)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", "\\n")
