"""Outside the launcher."""

import sys

import pytest

from callsheet import Runtime
from on_dragon.launch import needs_dragon


@needs_dragon
def test_asking_for_dragon_outside_its_launcher_gives_the_command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sweep.py"])
    with pytest.raises(RuntimeError, match=r"^[^\n]*`dragon sweep\.py`[^\n]*`dragon -s sweep\.py`[^\n]*$"):
        Runtime("dragon")


def test_asking_for_dragon_without_the_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "dragon", None)
    with pytest.raises(RuntimeError, match=r'^[^\n]*pip install "\.\[dragon\]"[^\n]*`dragon [^\n]*$'):
        Runtime("dragon")


def test_other_programs_never_import_dragon(run_script):
    source = """
        import asyncio, sys
        from callsheet import Runtime, Task

        async def main():
            await Runtime().spawn(Task(abs, (1,)))

        asyncio.run(main())
        print([name for name in sys.modules if "dragon" in name])
    """
    assert run_script(source) == "[]\n"
