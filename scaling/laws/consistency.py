"""Whether a table's parameters, tokens and FLOPs can all be right."""

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd

from scaling.errors import InputError
from scaling.io.tables import Table

log = logging.getLogger(__name__)

# The range of FLOPs over 6ND about their trend with size. In sweeps of one family it is under 1.2, and two families
# or context lengths can reach about 2.
_ODD_SCATTER, _IMPOSSIBLE_SCATTER = 1.5, 2.25
_USUAL = (0.4, 30)  # an embedding costs no FLOPs, and a tiny model's head and attention can cost most of them


def check_flops(table: Table, runs: pd.DataFrame, origins: Mapping[str, str]) -> None:
    """FLOPs over 6ND depend on the model alone, so they change smoothly with its size, whatever a run's length."""
    headers = [origins.get(name) for name in ("params", "tokens", "flops")]
    if runs.empty or not all(header in table.cells for header in headers) or "flops_6nd" in table.cells:
        return
    ratios, sizes = runs["flops"] / (6 * runs["params"] * runs["tokens"]), np.log(runs["params"])
    trend = np.vander(sizes - sizes.mean(), 3)
    residuals = np.log(ratios) - trend @ np.linalg.lstsq(trend, np.log(ratios))[0]
    remedy = (
        "Correct the table, or say what to trust: its tokens with --flops 6nd, its FLOPs with --column tokens=, "
        "or both with --flops exact"
    )
    conflict = f"{table.name}: the columns {headers[0]!r}, {headers[1]!r} and {headers[2]!r} disagree"
    if (scatter := np.exp(np.ptp(residuals))) > _IMPOSSIBLE_SCATTER:
        low, high = residuals.idxmin(), residuals.idxmax()
        raise InputError(
            f"{conflict}: the FLOPs are {ratios[low]:.2g} times 6 × parameters × tokens (6ND) in row {low}, and "
            f"{ratios[high]:.2g} times in row {high}, which their sizes do not explain. {remedy}"
        )
    if scatter > _ODD_SCATTER or not ratios.between(*_USUAL).all():
        log.warning(
            "%s, unless the models are sparse or mixed: the FLOPs are %.2g to %.2g times 6ND. %s.",
            *(conflict, ratios.min(), ratios.max(), remedy),
        )
