"""Lines in NONMEM's default format, 1PE12.4, read four bytes at a time: several times faster than a general parser."""

import numpy as np

from fastresid.memory import pooled

_WIDTH = 12
_POWERS = np.arange(-22, 23)  # a product or quotient with these powers of ten is correctly rounded
_TIMES, _OVER = (np.array([float(10 ** max(sign * int(k), 0)) for k in _POWERS]) for sign in (1, -1))


def _to_number(word: np.ndarray) -> bool:
    """Replaces four ASCII digits by the number that they spell; False if they are not all digits."""
    word -= 0x30303030  # "0000"
    # Adding 0x76 sets the top bit of any byte above 9.
    if np.bitwise_or.reduce((word + 0x76767676) | word, axis=None) & 0x80808080:
        return False
    # Each multiplication joins neighbours: first digits into pairs, then the two pairs.
    word *= 10 * 2**8 + 1
    word >>= 8
    word &= 0x00FF00FF
    word *= 100 * 2**16 + 1
    word >>= 16
    return True


def read_fixed(text: np.ndarray, columns: int, wanted: list[int]) -> np.ndarray | None:
    """(wanted, lines), or None unless every line has that many fields such as ` -1.2345E+02`."""
    end = _WIDTH * columns
    length = end + (2 if len(text) > end and text[end] == ord("\r") else 1)  # of a line, with its line break
    if len(text) % length or not np.all(text[length - 1 :: length] == ord("\n")):
        return None
    # A field is three little-endian words: " -1.", "2345" and "E+02".
    words = np.ndarray((3, columns, len(text) // length), "<u4", text, strides=(4, _WIDTH, length))
    head, fraction, tail = own = pooled((3, len(wanted), words.shape[2]), np.uint32)
    own[:] = words if wanted == list(range(columns)) else words[:, wanted]
    signs, letters = head & 0xFF00FFFF, tail & 0xFFFF
    negative, small = signs == 0x2E002D20, letters == 0x2D45  # " -?." and "E-"
    if not ((negative | (signs == 0x2E002020)) & (small | (letters == 0x2B45))).all():
        return None
    head &= 0x00FF0000
    head >>= 8
    tail -= letters
    tail |= head
    tail |= 0x30  # now "0", the leading digit and the exponent's two
    if not (_to_number(fraction) and _to_number(tail)):
        return None
    leading = tail // 100
    tail -= 100 * leading
    fraction += 10000 * leading
    place, whole = tail.view(np.int32), fraction.view(np.int32)
    place *= 1 - 2 * small.view(np.int8)
    place += -4 - int(_POWERS[0])
    whole *= 1 - 2 * negative.view(np.int8)
    if place.min() < 0 or place.max() >= len(_POWERS):
        return None
    values = _OVER.take(place, mode="clip", out=pooled(place.shape, np.float64))
    np.divide(whole, values, out=values)
    if place.max() > -_POWERS[0]:
        values *= _TIMES.take(place)
    return values
