"""Times the quickstart from an empty cache, and takes away the time of its steps.

The steps are timed apart, already compiled and with nothing else running: a sample of each shape's, times their number.
"""

import os
import tempfile

from benchmarks import timing


def training_seconds(out: str) -> float:
    """Of the runs' steps, and of the forward passes that validate them."""
    from scaling.config import Execution
    from scaling.data.store import TokenStore
    from scaling.optimizers.groups import ANY_HYPERPARAMETERS
    from scaling.spec.recipe import Recipe
    from scaling.study.folder import StudyFolder
    from scaling.train.bench import StepTimer
    from scaling.train.validation import validate_on

    folder = StudyFolder(out)
    specs, seconds = [run.spec for run in folder.read().runs], 0.0
    store = TokenStore.open(folder.tokens(specs[0].data))
    for model, batch in {(spec.model, spec.batch) for spec in specs}:
        timer, own = StepTimer(model, batch, Recipe(), Execution()), [spec for spec in specs if spec.model == model]
        seconds += sum(spec.tokens for spec in own) / max(timer.tokens_per_second(40) for _ in range(3))
        arguments = (
            store.validation["held_out"],
            store,
            timer.trainer,
            timer.trainer.init(ANY_HYPERPARAMETERS, 0).params,
            timer.placement,
        )
        seconds += len(own) * min(timing.timed(lambda: validate_on(*arguments)) for _ in range(2))  # noqa: B023
    return seconds


def unit_seconds(out: str) -> float:
    """Of the evaluations and fine-tunes, done again once all is compiled. Their tokenizing and saving are included."""
    from scaling.config import Execution
    from scaling.io import storage
    from scaling.study.folder import StudyFolder
    from scaling.study.score_worker import Inputs, run_units

    inputs = Inputs(folder := StudyFolder(out))
    for _ in range(2):
        for name in ("scores", "evaluations"):
            storage.remove(folder.file(name))
        seconds = timing.timed(lambda: run_units(inputs, folder.read().units, Execution()))
    return seconds


if __name__ == "__main__":
    timing.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        os.environ["XDG_CACHE_HOME"], out = scratch, f"{scratch}/out"
        whole = timing.command("sweep", "quickstart", "--out", out).seconds
        from scaling import api
        from scaling.devices import hosts
        from scaling.devices.backend import use_compilation_cache

        hosts.connect()
        use_compilation_cache()
        runs, training, units = len(api.plan("quickstart")), training_seconds(out), unit_seconds(out)
    print(f"{whole:.0f} s in total: {training:.0f} s of training and validation, and {units:.0f} s of tasks")
    print(f"The rest is {(whole - training - units) / runs:.1f} s for each of {runs} runs")
