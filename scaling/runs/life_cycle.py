"""The life cycle of a pretraining run, an evaluation and a fine-tune: claim it, describe it, work, and finish it."""

from collections.abc import Callable

from scaling.config import Precision
from scaling.devices import hosts
from scaling.devices.backend import choose_backend, describe_devices
from scaling.errors import Diverged
from scaling.runs import provenance
from scaling.runs.records import Record, RunFolder


def environment(precision: Precision) -> Record:
    resolved = choose_backend(precision).precision
    return {"precision": resolved, "hardware": describe_devices(), "software": provenance.software()}


def carry_out(
    folder: RunFolder,
    precision: Precision,
    describe: Callable[[], object],
    work: Callable[[int], Record],
    clean_up: Callable[[Record], None] = lambda _: None,
) -> Record:
    """Every process of a job calls this and runs `work(claim)`. Only the first runs `describe` and `clean_up`."""

    def start() -> int:
        claim = folder.claim()
        describe()
        return claim

    def finish() -> None:
        folder.check_claim(claim)
        folder.finish(result)
        clean_up(result)

    try:
        claim = hosts.from_leader(start)
        try:
            result = work(claim)
        except Diverged as error:
            result = {"status": "diverged", "reason": str(error)}
        result |= environment(precision)
        hosts.from_leader(finish)
    except Exception as error:
        folder.report_failure(error)
        raise
    return result
