"""Other libraries' errors, as parts of our own one-line messages."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
