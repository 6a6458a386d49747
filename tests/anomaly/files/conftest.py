from datetime import datetime, timedelta

import pytest

from hybrid.anomaly.files import Reading
from hybrid.anomaly.files.sheet import interpret
from hybrid.anomaly.files.table import read_table


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def read(tmp_path):
    def run(content, growing=False, **options):
        path = tmp_path / "in.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return interpret(read_table(path, Reading(**options), growing), Reading(**options))

    return run


@pytest.fixture
def lines():
    """A header and 60 hourly rows."""
    start = datetime(2024, 1, 30)
    return ["time,load\n"] + [f"{start + timedelta(hours=n)},{10 + n % 6 * 7 + n % 5}\n" for n in range(60)]
