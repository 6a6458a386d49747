"""The layout of InfluxDB's exports, which say what tells their series apart."""

ANNOTATIONS = ("#group", "#datatype", "#default")
OWN_COLUMNS = ("", "result", "table", "_start", "_stop")  # describe the query, and hold no measurement


def is_export(header: list[str]) -> bool:
    return {"result", "table", "_time"} <= set(header)


def is_datatypes(row: list[str]) -> bool:
    return row[0] == "#datatype"


def series_columns(header: list[str], above: list[list[str]]) -> tuple[str, ...]:
    """`above` has the rows above the header. Tables are numbered afresh in each export, so they come last."""
    if not is_export(header):
        return ()
    grouped = next((row for row in above if row[0] == "#group"), None)
    if grouped:
        names = [name for name, flag in zip(header, grouped, strict=False) if flag == "true"]
    else:
        names = header if "_value" in header else []
    return tuple(name for name in names if name not in (*OWN_COLUMNS, "_time", "_value")) or ("table",)
