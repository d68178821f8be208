"""Numbers and names as researchers write them: 70M, 1.4e12, Val Loss."""

import math
import re
import unicodedata
from decimal import Decimal

_EXPONENTS = {"k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


def fold(cell: object) -> str:
    """Normalizes a cell's text for comparison: NFKC, lower case, and no leading or trailing whitespace."""
    return "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().casefold()


def parse_number(text: str) -> float:
    """Reads a finite number with an optional K, M, B (or G) or T suffix. Raises ValueError otherwise."""
    body = text.strip()
    exponent = _EXPONENTS.get(body[-1:].lower(), 0)
    try:
        # Decimal keeps 8.2M at exactly 8,200,000.
        value = float(Decimal(body[:-1] if exponent else body).scaleb(exponent))
    except ArithmeticError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number (write it like 1500, 70M or 1.4e12)")
    return value


def number(value: float, digits: int = 4) -> str:
    """Formats to `digits` significant digits, with a short exponent if needed: 2144, 0.3473, 5.76e23."""
    rounded = float(f"{value:.{digits}g}")
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{rounded:g}")


def format_count(value: float) -> str:
    """Three significant digits with a suffix, as in 124M. Past the trillions, it uses an exponent."""
    rounded = float(f"{value:.3g}")
    if abs(rounded) < 1e15:
        for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
            if abs(rounded) >= scale:
                return f"{rounded / scale:.3g}{suffix}"
    return f"{rounded:.3g}".replace("e+", "e")
