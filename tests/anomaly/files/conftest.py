from datetime import datetime, timedelta

import pytest


@pytest.fixture
def lines():
    """A header and 60 hourly rows."""
    start = datetime(2024, 1, 30)
    return ["time,load\n"] + [f"{start + timedelta(hours=n)},{10 + n % 6 * 7 + n % 5}\n" for n in range(60)]
