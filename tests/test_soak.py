import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.heavy
def test_short_soak_loses_repeats_and_confuses_nothing():
    soak = Path(__file__).with_name("soak.py")
    result = subprocess.run([sys.executable, soak, "20000", "1"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "All 20,000 tasks ended once" in result.stdout
