"""Sizes, counts and names as messages show them."""


def format_bytes(count: float) -> str:
    bits, unit = (30, "GiB") if count >= 2**30 else (20, "MiB") if count >= 2**20 else (10, "KiB")
    return f"{count / 2**bits:.1f} {unit}"


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, or a plot could not hold."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
