import re


def number(value: float, digits: int = 4) -> str:
    """To so many significant digits, with a short exponent where it needs one: 2144, 0.3473, 5.76e23."""
    rounded = float(f"{value:.{digits}g}")
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{rounded:g}")
