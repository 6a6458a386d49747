import sys

import pytest

from bench import reading
from hybrid.anomaly.files import Reading

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@pytest.mark.parametrize("name", reading.SHAPES)
def test_each_shape_reads_as_it_was_written_and_a_misreading_is_caught(name, tmp_path):
    shape, path = reading.SHAPES[name], tmp_path / "table.csv"
    count, total = reading.write(path, shape, 100_000)
    reading.read(path, Reading(series=shape.series), count, total)
    with pytest.raises(ValueError, match="misread"):
        reading.read(path, Reading(series=shape.series), count, total * 1.1)
