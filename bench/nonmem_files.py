"""Writes large tables in NONMEM's default format, quickly."""

import numpy as np


def printed(values):
    """Rounded to NONMEM's five significant digits."""
    scale = 10.0 ** (4 - np.floor(np.log10(np.abs(values) + (values == 0))))
    return np.rint(values * scale) / scale


def write(path, columns, tables=1):
    """The rows, divided evenly among so many tables."""
    cells = []
    for values in columns.values():
        distinct, which = np.unique(printed(np.asarray(values, float)), return_inverse=True)
        cells.append(np.array([b"%12.4E" % value for value in distinct])[which])
    header = ("TABLE NO.  1\n " + "".join(f"{name:12}" for name in columns).rstrip() + "\n").encode()
    with path.open("wb") as file:
        for parts in zip(*(np.split(column, tables) for column in cells), strict=True):
            text = np.column_stack(parts).view(np.uint8)
            file.write(header + np.column_stack([text, np.full(len(text), ord("\n"), np.uint8)]).tobytes())
    return path
