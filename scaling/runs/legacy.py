"""What it takes to open the folders of earlier releases. tests/formats has one of each."""

import re
from collections.abc import Collection, Mapping

from scaling.io.settings import digest_of

# Up to 0.3.0, a run recorded a digest of each source file's text. Today's training code takes the same steps as that
# release's, within rounding. tests/test_formats.py checks that, and says when to renew the second digest.
_CODE_OF_0_3_0 = "8be6baa8472d1177"
SAME_TRAINING_CODE = "eb7136fe22161a41"


def is_equivalent(recorded: Mapping[str, str], training_code: Mapping[str, str]) -> bool:
    files = {name: digest for name, digest in recorded.items() if name.startswith("scaling/")}
    return (digest_of(files)[:16], digest_of(training_code)[:16]) == (_CODE_OF_0_3_0, SAME_TRAINING_CODE)


def stored_array(name: str, stored: Collection[str]) -> str:
    """Up to 0.3.0, a checkpoint had one state of Adam and one of Muon, and not one for each group of parameters."""
    found = re.fullmatch(r"optimizer\..*?\.(count|ns_coeffs|[mn]u\..+)", name)
    old = [f"optimizer.{method}.{found[1]}" for method in ("adam", "muon")] if found else []
    return next((each for each in (name, *old) if each in stored), name)
