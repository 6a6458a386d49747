import pytest

from hybrid import ptx
from hybrid.ptx.nvrtc import cache, library


@pytest.fixture
def nvrtc(tmp_path, monkeypatch):
    """The compiler, with an empty cache."""
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    try:
        return library.nvrtc()
    except ptx.PtxError as error:
        pytest.skip(str(error))


@pytest.fixture
def compilations(nvrtc, monkeypatch):
    """The flags of each run of NVRTC."""
    runs, run = [], nvrtc.run
    monkeypatch.setattr(nvrtc, "run", lambda files, flags, *rest: runs.append(flags) or run(files, flags, *rest))
    return runs
