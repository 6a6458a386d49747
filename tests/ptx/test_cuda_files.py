"""Headers, and the cache that must notice every change to them."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from hybrid import ptx
from hybrid.ptx.nvrtc import cache, includes
from tests.ptx.programs import stored_by, storing

pytestmark = pytest.mark.usefixtures("nvrtc")


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.fixture
def value(ptx_device):
    return lambda *args, **kwargs: stored_by(ptx.compile_cuda(*args, **kwargs), ptx_device)


def test_each_header_is_the_one_that_a_compiler_would_take(write, value, tmp_path):
    write("src/same.h", "#pragma once\nconstexpr int beside = 1;")
    write("src/sub/same.h", '#include "../same.h"\nconstexpr int nested = 20;')
    write("src/sub/outer.h", '# /* why not */ include \\\n "same.h"')
    write("include/same.h", "constexpr int searched = 300;")
    write("include/first.h", "constexpr int first = 50000;")
    lines = ['#include "same.h"', '#include "sub\\outer.h"', "#include <same.h>", '#include "given.h"']
    lines += ['// #include "absent.h"', "#if 0", '#include "absent.h"', "#endif"]
    main = write("src/k.cu", storing("beside + nested + searched + given + first", "\n".join(lines)))
    headers = {"given.h": '#include "same.h"\nconstexpr int given = 4000 * beside;'}
    assert value(main, headers=headers, flags=[f"-I{tmp_path / 'include'}", "--pre-include=first.h"]) == 54321


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: text.replace("\n", "\r").encode("cp1252"),
        lambda text: gzip.compress(text.strip().encode()),
    ],
)
def test_files_as_editors_save_them(write, value, saved):
    write("d\xe9j\xe0 vu/part.h", saved("// caf\xe9\n#define N \\\n 1\n"))
    assert value(str(write("d\xe9j\xe0 vu/k.cu", saved(storing("N", '// caf\xe9\n#include "part.h"'))))) == 1


def test_whatever_changes_the_result_misses_the_cache(write, value, compilations, nvrtc, tmp_path, monkeypatch):
    write("second/inner.h", "#define INNER 1")
    write("outer.h", '#include <inner.h>\n#if __has_include("maybe.h")\n#define MORE 1\n#else\n#define MORE 0\n#endif')
    write("first/unused.h", "")
    main = write("k.cu", storing("INNER + MORE + GIVEN + DEFINED", '#include "outer.h"\n#include "given.h"'))
    arguments = {
        "include_dirs": [tmp_path / "first", tmp_path / "second"],
        "headers": {"given.h": "#define GIVEN 0"},
        "defines": {"DEFINED": 0},
    }
    steps = [
        (1, lambda: None),
        (2, lambda: write("second/inner.h", "#define INNER 2")),
        (3, lambda: write("first/inner.h", "#define INNER 3")),
        (4, lambda: write("maybe.h", "")),
        (5, lambda: arguments.update(headers={"given.h": "#define GIVEN 1"})),
        (6, lambda: arguments.update(defines={"DEFINED": 1})),
        (6, lambda: arguments.update(flags=["--use_fast_math"])),
        (6, lambda: arguments.update(options=ptx.JitOptions(target="sm_75"))),
        (6, lambda: monkeypatch.setattr(nvrtc, "identity", "the next release")),
    ]
    for count, (expected, change) in enumerate(steps, 1):
        change()
        assert value(main, **arguments) == expected == value(main, **arguments) and len(compilations) == count


def test_a_change_in_cuda_s_own_headers_is_seen(write, value, compilations, tmp_path):
    write("cccl/cub/version.cuh", '#define INNER "inner.cuh"\n#include INNER')
    for number in (1, 22, 22):
        if number != 22 or len(compilations) == 1:
            write("cccl/cub/inner.cuh", f"#define N {number}")
        assert value(storing("N", "#include <cub/version.cuh>"), include_dirs=[tmp_path / "cccl"]) == number
    assert len(compilations) == 2


def test_text_includes_from_the_working_directory(write, value, monkeypatch):
    for number in (1, 2):
        monkeypatch.chdir(write(f"{number}/n.h", f"#define N {number}").parent)
        assert value(storing("N", '#include "n.h"')) == number


def test_an_include_by_macro_is_never_cached(write, value, tmp_path):
    write("once.h", "#pragma once\nconstexpr int zero = 0;")
    main = write("k.cu", storing("N + zero", '#include "once.h"\n#include WHICH'))
    for number in (1, 2):
        write("n.h", f'#include "once.h"\n#define N {number}')
        assert value(main, defines={"WHICH": '"n.h"'}) == number
    assert not (tmp_path / "cache").exists()


def test_a_damaged_cache_gives_the_right_kernel(value, compilations, tmp_path):
    assert value(storing(2)) == 2
    (other,) = (tmp_path / "cache").iterdir()
    assert value(storing(1)) == 1
    (file,) = set((tmp_path / "cache").iterdir()) - {other}
    whole, stored = file.read_bytes(), json.loads(file.read_bytes())
    swapped = stored | {"result": json.loads(other.read_bytes())["result"]}
    damages = [b"", whole[:-9], b"\xff" * 99, b"[]", b"[" * 99999, other.read_bytes()]
    damages += [json.dumps(each).encode() for each in (swapped, stored | {"version": 2})]
    for damage in damages:
        file.write_bytes(damage)
        assert value(storing(1)) == 1 and file.read_bytes() == whole
    assert len(compilations) == 2 + len(damages)
    file.unlink()
    file.mkdir()
    assert value(storing(1)) == 1


def test_a_cache_that_is_unwritable_or_off(write, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for setting in (str(write("a file", "") / "cache"), "off"):
        monkeypatch.setenv(cache.VARIABLE, setting)
        assert value(storing(1)) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a file"]


def test_the_cache_drops_only_its_own_oldest_files(write, compilations, tmp_path, monkeypatch):
    notes = write("cache/notes.txt", "x" * 99999)
    ptx.compile_cuda(storing(1))
    (oldest,) = (tmp_path / "cache").glob("*.json")
    monkeypatch.setattr(cache, "MAX_BYTES", oldest.stat().st_size * 3 // 2)
    for _ in range(2):
        ptx.compile_cuda(storing(2))
    assert len(compilations) == 2 and notes.exists() and not oldest.exists()


def test_the_first_format_of_the_cache_is_read(tmp_path):
    key = "0" * 64
    (tmp_path / "cache").mkdir()
    shutil.copy(Path(__file__).with_name("cuda_cache_v1.json"), tmp_path / "cache" / f"{key}.nvrtc.json")
    assert cache.read(key) == (b".version 7.0\n", "a log", {"k<int>": "_Z1kIiEvv"})


def test_limits_and_damaged_files(write, monkeypatch):
    with pytest.raises(ValueError, match=r"k\.cu is a damaged gzip"):
        ptx.compile_cuda(write("k.cu", gzip.compress(storing(1).encode())[:-9]))
    monkeypatch.setattr(includes, "MAX_FILES", 2)
    with pytest.raises(ValueError, match="exceed the limit"):
        ptx.compile_cuda(storing(1), headers={"a.h": "", "b.h": ""})
