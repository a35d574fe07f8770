"""Starts the probe in a Python program, then puts everything back as the program would have found it.

Any Python may run this, so it keeps to old syntax.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_contact = os.environ.pop("CALLSHEET_WITNESS", None)
if _contact and sys.version_info[:2] >= (3, 8):
    __import__("_callsheet_probe").start_in_program(_contact)

sys.path[:] = [_entry for _entry in sys.path if _entry != _here]
sys.path_importer_cache.pop(_here, None)
_rest = [_entry for _entry in os.environ.pop("PYTHONPATH", _here).split(os.pathsep) if _entry != _here]
if _rest:
    os.environ["PYTHONPATH"] = os.pathsep.join(_rest)

# Hand over to the installation's own. If there is none, `site` expects this ImportError and is silent.
_this = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
