"""The commands that check a plug-in, and check and time this hardware."""

from typing import Annotated

import typer

from scaling.cli.arguments import SetOption, StudyArgument, parse_settings
from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError

Size = Annotated[int | None, typer.Option(min=1)]


def bench(
    preset: Annotated[str, typer.Option(help="modern, gpt1, gpt2, gpt3, or a published size: gpt2-medium.")] = "gpt2",
    layers: Size = None,
    width: Size = None,
    heads: Size = None,
    context: Size = None,
    vocab: Size = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences per step, on all devices together.")] = 8,
    micro_batch: Annotated[int | None, typer.Option(min=1, help="Sequences per device in one forward pass.")] = None,
    remat: Annotated[str | None, typer.Option(help="none, matmuls or full.")] = None,
    precision: Annotated[str, typer.Option(help="auto, bfloat16 or float32.")] = "auto",
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="About how long to measure for.")] = 5,
    settings: SetOption = None,
    json: JsonFlag = False,
) -> None:
    """Time the trainer's own step on this hardware, on random tokens. --set takes keys of `model` and `train`."""
    from scaling.config import Execution
    from scaling.devices import hosts
    from scaling.devices.backend import use_compilation_cache
    from scaling.io.settings import validate, with_value
    from scaling.spec import shapes
    from scaling.spec.recipe import Recipe
    from scaling.study.definition import ModelChoice
    from scaling.train import bench as timing

    preset = preset.lower()
    if preset not in shapes.PRESETS | shapes.PUBLISHED:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(shapes.PRESETS | shapes.PUBLISHED)}")
    given = {"layers": layers, "width": width, "heads": heads, "context": context, "vocab": vocab}
    shape = {} if width else shapes.published_shape(preset if preset in shapes.PUBLISHED else "gpt2")
    document = {"model": shape | {key: n for key, n in given.items() if n}, "train": {"precision": precision}}
    for key, value in parse_settings(settings).items():
        if key.lower().partition(".")[0] not in document or "." not in key:
            raise InputError(f"--set {key}: only keys of `model` and `train` go with bench, as in model.mlp=gelu")
        document = with_value(document, key.lower(), value)
    chosen = validate(ModelChoice, document["model"], "model").model_dump(exclude_none=True)
    model = shapes.build_model(chosen.pop("preset", preset.partition("-")[0]), **chosen)
    recipe = validate(Recipe, document["train"], "train")
    execution = validate(Execution, {"micro_batch": micro_batch, "remat": remat}, "bench")
    hosts.connect()
    use_compilation_cache()
    result = timing.bench(model, batch, recipe, execution, seconds)
    if json:
        print_json(result)
    else:
        print(f"{result['tokens_per_second']:,.0f} tokens per second on {result['hardware']} in {result['precision']}")
        print(f"MFU {result['mfu']:.1%} of {result['peak_flops']:.3g} FLOP/s, counting {result['mfu_counts']}")


def check(study: StudyArgument, settings: SetOption = None) -> None:
    """Try a study's plug-ins on a small copy of the model. A sweep or a launch does this before it trains."""
    from scaling import api

    passed = api.check(study, settings=parse_settings(settings))
    print(f"Passed: {', '.join(passed)}." if passed else "The study's runs use only built-in parts.")


def doctor(
    out: Annotated[str, typer.Option(metavar="DIR", help="Where to try a checkpoint. Nothing is left there.")],
    json: JsonFlag = False,
) -> None:
    """Check new hardware: the fused, sharded path against plain float32, and a checkpoint's round trip."""
    from scaling.devices import hosts
    from scaling.devices.backend import describe_devices
    from scaling.train.doctor import examine

    hosts.connect()
    checks = examine(out)
    if json:
        print_json({"hardware": describe_devices(), "checks": [check._asdict() | {"ok": check.ok} for check in checks]})
    else:
        print(describe_devices())
        rows = ([c.name, f"{c.error:.2g}", f"{c.limit:.2g}", "ok" if c.ok else "FAILED"] for c in checks)
        print_table(["check", "error", "limit", ""], rows)
    if not all(check.ok for check in checks):
        raise typer.Exit(1)
