"""The commands and their options. The work is in `lowbit.checkpoints`."""

# typer reads the annotations at run time, so they are spelled as Python 3.9 evaluates them.
from typing import Optional

import typer
from typer import Argument, Option

from lowbit import checkpoints
from lowbit._config import version
from lowbit._conversion import ROUNDINGS
from lowbit.checkpoints import _plot
from lowbit.checkpoints._convert import TARGETS
from lowbit.checkpoints._errors import one_line
from lowbit.checkpoints._inspection import SCOPE
from lowbit.checkpoints._plan import ENGINES
from lowbit.cli import _terminal
from lowbit.overflow import compare_formats
from lowbit.overflow._text import counted

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_SOURCE = "A safetensors file, a model's folder, sharded or not, or a Hugging Face name."
_REVISION = "The branch, tag or commit of a Hugging Face model."


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lowbit {version('lowbit')}")
        raise typer.Exit


@app.callback()
def _lowbit(
    _: bool = Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Will a model fit a narrow format? Find out, and convert it, on any CPU.

    The exit status is 0 for success, 1 if the model doesn't fit, and 2 for an error.
    """


@app.command()
def formats(
    names: Optional[list[str]] = Argument(
        None, metavar="[FORMAT]...", help="Such as fp16, bf16 or e4m3. By default, all."
    ),
) -> None:
    """Compare the range and precision of number formats."""
    with _terminal.reporting():
        print(compare_formats(*names or []))


@app.command()
def inspect(
    source: str = Argument(help=_SOURCE),
    fits: Optional[str] = Option(
        None, metavar="FORMAT", help="Judge a plain cast to this, such as fp16 or e4m3."
    ),
    json: bool = Option(False, "--json", help="Print strict JSON, not a table."),
    plot: Optional[str] = Option(
        None, metavar="FILE", help="Draw the histograms in a .png, .svg or .pdf file."
    ),
    top: Optional[int] = Option(
        None, metavar="N", min=0, help="Show only the worst N tensors in the table."
    ),
    revision: Optional[str] = Option(None, metavar="NAME", help=_REVISION),
) -> None:
    """Show each tensor's range, and whether it fits a format.

    The worst come first. A model doesn't fit, and the exit status is 1, if a tensor holds NaN or
    inf, has a value that would overflow, or would lose most of its values to underflow.

    This judges weights only. To judge activations, run the model under lowbit.watch.
    """
    with _terminal.reporting():
        if plot is not None:
            _plot.check_path(plot)
        with _terminal.progress_bar("Reading") as progress:
            report = checkpoints.inspect(source, fits, revision=revision, progress=progress)
        if plot is not None:
            report.plot(plot)
        with _terminal.until_closed():
            if json:
                print(report.to_json())
            else:
                header, rows = report._table(top)
                _terminal.print_table(header, rows, [not each.fits for each in report.tensors])
                if rest := len(report.tensors) - len(rows):
                    print(f"... and {counted(rest, 'more tensor')}")
                print(f"\n{report.verdict}\n{SCOPE}")
    raise typer.Exit(0 if report.fits else _terminal.DOES_NOT_FIT)


@app.command()
def convert(
    context: typer.Context,
    source: str = Argument(help=_SOURCE),
    dest: str = Argument(help="A folder, or one file if it ends in .safetensors."),
    to: str = Option(metavar="TARGET", help=f"One of {', '.join(TARGETS)}."),
    rounding: str = Option("nearest", metavar="MODE", help=f"One of {', '.join(ROUNDINGS)}."),
    seed: int = Option(0, metavar="N", help="For stochastic rounding."),
    scale_rule: Optional[str] = Option(
        None,
        metavar="RULE",
        help="ceil clips nothing; mse has the least error; floor is MX's default.",
    ),
    saturate: bool = Option(
        False, "--saturate", help="Clamp what would overflow, instead of refusing."
    ),
    skip: Optional[list[str]] = Option(
        None,
        metavar="PATTERN",
        help="Leave alone the tensors with this in their names. It may hold * and ?, or be a "
        "regular expression after 're:'. Repeat it for more.",
    ),
    include: Optional[list[str]] = Option(
        None,
        metavar="PATTERN",
        help="Convert these too, such as lm_head or what the source keeps wide.",
    ),
    engine: Optional[str] = Option(
        None, metavar="NAME", help=f"Write what this loads, or refuse: {' or '.join(ENGINES)}."
    ),
    errors: bool = Option(
        False, "--errors", help="List each tensor's relative error, worst first."
    ),
    force: bool = Option(
        False, "--force", help="Replace DEST, and all that it holds, if it exists."
    ),
    dry_run: bool = Option(
        False, "--dry-run", help="Show what each tensor would become, and stop."
    ),
    revision: Optional[str] = Option(None, metavar="NAME", help=_REVISION),
) -> None:
    """Quantize a model, or write it in bf16, fp16 or fp32.

    A scheme is written in the compressed-tensors layout, and leaves embeddings, norms, output heads
    and tied weights alone. A dtype is for every float tensor. Both leave alone what the source
    keeps wider than the rest. The source may be quantized itself.

    DEST appears whole or not at all. If a tensor would overflow, the exit status is 1.
    """
    with _terminal.reporting():
        with _terminal.progress_bar("Converting") as progress:
            # Each parameter above has the name that the function gives it.
            given = {name: value for name, value in context.params.items() if value is not None}
            given["errors"] = errors or "sample"  # The summary always names the worst.
            result = checkpoints.convert(**given, progress=progress)
        with _terminal.until_closed():
            if dry_run and not errors:
                rows = [
                    [one_line(each.name), each.before, each.after, each.reason or ""]
                    for each in result.tensors
                ]
                _terminal.print_table(["tensor", "from", "to", "left alone"], rows)
                print()
            if errors:
                storage = {each.name: (each.before, each.after) for each in result.tensors}
                rows = [
                    [one_line(name), *storage[name], f"{error:.3g}"]
                    for name, error in result.errors.items()
                ]
                _terminal.print_table(["tensor", "from", "to", "relative error"], rows)
                print()
            print(result)
