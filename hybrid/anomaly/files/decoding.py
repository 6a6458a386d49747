"""Bytes as text."""

import codecs
import contextlib
import re

from charset_normalizer import from_bytes

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def marked_encoding(data: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)


def to_utf8(data: bytes, encoding: str | None) -> tuple[bytes, bool]:
    """The text without a byte-order mark, and whether it was taken for Windows-1252. A mark outranks `encoding`."""
    told = marked_encoding(data) or encoding
    with contextlib.suppress(UnicodeError):
        if told:
            return data.decode(told).encode(), False
        # With no sample to judge the language by, which numbers would mislead, it takes the first that decodes.
        found = from_bytes(data, steps=1, chunk_size=0, cp_isolation=["utf_8", "cp1252"], preemptive_behaviour=False)
        if (best := found.best()) is not None:
            return (data, False) if best.encoding == "utf_8" else (str(best).encode(), True)
    raise ValueError(f"this is not {told or 'UTF-8'} text; save it as UTF-8, or give the right --encoding")


def whole_lines(data: bytes) -> int:
    """The bytes up to the last line end. What follows may stop within a character."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    zeros = re.match(rb"\0*", data[end : end + -end % 4])  # the rest of a little-endian line end
    return end + zeros.end() if zeros and end % 2 else end
