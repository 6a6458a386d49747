import json
import subprocess
import sys
from pathlib import Path

from hybrid.overriding.switch import OPERATORS


def test_torchs_own_samples_pass_on_our_kernels():
    command = [sys.executable, "-m", "tests.overriding.opinfo_checks"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    served = json.loads(done.stdout.splitlines()[-1])
    assert {op for counts in served.values() for op in counts} >= OPERATORS.keys()
