"""`scaling fit` and `scaling reproduce`."""

import os
from dataclasses import asdict
from typing import Annotated, Any

import typer

from scaling.cli.output import JsonFlag, print_json, print_table
from scaling.errors import InputError
from scaling.io.numbers import format_count, number, parse_number


def _option(meaning: str, metavar: str) -> Any:
    return typer.Option(help=meaning, metavar=metavar, show_default=False)


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, equals, value = map(str.strip, text.partition("="))
        if not equals or key in pairs:
            raise InputError(f"{option} takes NAME=VALUE, each name once, not {text!r}")
        pairs[key] = value
    return pairs


def _number(option: str, text: str) -> float:
    try:
        return parse_number(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from error


def fit(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A table of runs, or a study's folder.")],
    law: Annotated[
        str | None,
        _option(
            "chinchilla, tied, coupled, kaplan, kaplan-n, kaplan-d, kaplan-c, compute, repeated, isoflop, "
            "isoflop-akima, envelope, task, hyperparameters, or a law that a plug-in defines. By default, the form "
            "that forecasts this table best is chosen.",
            "NAME",
        ),
    ] = None,
    predict: Annotated[str | None, _option("Predict each row of this table.", "TABLE")] = None,
    budget: Annotated[str | None, _option("Recommend the best run for this compute budget.", "FLOPS")] = None,
    chips: Annotated[str | None, _option("The budget as chips, such as 8xh100.", "COUNTxCHIP")] = None,
    hours: Annotated[float | None, _option("With --chips: how long they run.", "HOURS")] = None,
    mfu: Annotated[float, typer.Option(help="With --chips: the model FLOPs utilization.")] = 0.4,
    target_loss: Annotated[float | None, _option("Recommend the cheapest run with this loss.", "LOSS")] = None,
    serve: Annotated[str | None, _option("Include the cost of inference on this many tokens.", "TOKENS")] = None,
    unique_tokens: Annotated[str | None, _option("With --law repeated: the dataset's size.", "TOKENS")] = None,
    compare: Annotated[
        str | None, _option("Compare the variants that this column names, instead of fitting a law.", "HEADER")
    ] = None,
    baseline: Annotated[
        str | None, _option("With --compare: the variant to compare against. The default is the first.", "NAME")
    ] = None,
    column: Annotated[list[str] | None, _option("Say which column to read, as in loss=val/c4.", "NAME=HEADER")] = None,
    where: Annotated[list[str] | None, _option("Use only these rows, as in dataset=c4.", "HEADER=VALUE")] = None,
    params: Annotated[str | None, _option("Count parameters as total, nonembed or with_head.", "COUNT")] = None,
    flops: Annotated[str | None, _option("Count FLOPs as exact (the table's) or 6nd.", "COUNT")] = None,
    objective: Annotated[str | None, _option("Minimize huber, log-squares or squares.", "NAME")] = None,
    weights: Annotated[str | None, _option("How to weight the runs: equal or frontier.", "NAME")] = None,
    samples: Annotated[int, typer.Option(help="The number of bootstrap samples.")] = 1000,
    seed: Annotated[int, typer.Option(help="The bootstrap's seed.")] = 0,
    out: Annotated[str | None, _option("Write report.html, fits.json and figures/ here.", "DIR")] = None,
    perplexity: Annotated[bool, typer.Option("--perplexity", help="Plot perplexity instead of loss.")] = False,
    json: JsonFlag = False,
) -> None:
    """Fit a scaling law to a table of runs, and forecast or size a larger run. Or compare its variants."""
    from scaling import laws
    from scaling.laws import summary

    title = os.path.basename(table.rstrip("/"))
    reading: dict[str, Any] = {"columns": _pairs("--column", column), "where": _pairs("--where", where), "flops": flops}
    if compare is not None:
        of_laws = (law, predict, budget, chips, hours, target_loss, serve, unique_tokens, params, objective, weights)
        if perplexity or any(option is not None for option in of_laws):
            raise InputError(
                "--compare fits no law, and goes with --baseline, --column, --where, --flops, --out and --json"
            )
        ablation = laws.compare(table, by=compare, baseline=baseline, **reading)
        if out is not None:
            from scaling.report import write_ablation

            write_ablation(out, ablation, title=title)
        if json:
            print_json(ablation.to_dict())
        else:
            print(summary.describe_ablation(ablation), *summary.describe_left_out(ablation.left_out), sep="\n")
        return
    if baseline is not None:
        raise InputError("--baseline goes with --compare")

    questions = sum(question is not None for question in (budget, chips, target_loss))
    if questions > 1 or (chips is None) != (hours is None):
        raise InputError("give one of --budget, --chips with --hours, and --target-loss")
    if (serve or unique_tokens) and not questions:
        raise InputError("--serve and --unique-tokens go with --budget, --chips or --target-loss")
    compute = None if budget is None else _number("--budget", budget)
    if chips is not None and hours is not None:
        count, _, chip = chips.lower().partition("x") if chips[:1].isdigit() else ("1", "", chips)
        compute = laws.chip_flops(chip.strip(), _number("--chips", count), hours, mfu)
    served = _number("--serve", serve or "0")
    unique = None if unique_tokens is None else _number("--unique-tokens", unique_tokens)

    fitted = laws.fit(
        table, law, params=params, objective=objective, weights=weights, samples=samples, seed=seed, **reading
    )
    predictions = None if predict is None else fitted.predict(predict)
    run = None
    if compute is not None:
        run = fitted.for_budget(compute, served=served, unique_tokens=unique)
    elif target_loss is not None:
        run = fitted.for_loss(target_loss, served=served, unique_tokens=unique)
    if out is not None:
        from scaling.report import write_fit

        write_fit(out, fitted, title=title, recommended=[run] if run else [], perplexity=perplexity)

    if json:
        records = [] if predictions is None else predictions.to_dict("records")
        print_json(fitted.to_dict() | {"predictions": records, "recommended": asdict(run) if run else None})
        return
    print(summary.describe_fit(fitted))
    if run:
        print(f"\n{summary.describe_allocation(fitted, run)}")
        if chips:
            print(f"The budget assumes that the chips reach {mfu:.0%} of their peak (--mfu).")
    if predictions is not None:
        print()
        rows = ([format_count(x) if abs(x) >= 1e4 else number(x) for x in row] for row in predictions.to_numpy())
        print_table(list(predictions), rows)


def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help="chinchilla, gpt3, llama3 or steplaw.")],
    out: Annotated[str, _option("Write report.html, fits.json and figures/ here.", "DIR")],
    data: Annotated[str | None, _option("Use this copy of the table instead of downloading it.", "FILE")] = None,
    mirror: Annotated[str | None, _option("Download from here instead of GitHub's raw files.", "URL")] = None,
    json: JsonFlag = False,
) -> None:
    """Redraw a paper's figures from its table, and print its numbers beside ours."""
    from scaling.laws import summary
    from scaling.report import reproduce as papers

    findings = papers.reproduce(name, out, data, mirror or papers.HOST)
    if json:
        print_json(findings.to_dict())
        return
    print_table(("quantity", "published", "ours", "90% interval"), summary.comparison_rows(findings.extra["published"]))
    print(f"\n{findings.extra['remark']}\nThe figures are in {os.path.join(out, 'report.html')}")
