"""The command line. Each command imports what it needs when it runs, so that help is instant."""

import gc
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

from fastresid.cli import demo, exporter, fit, glmm, nlme, study
from fastresid.cli.terminal import say
from fastresid.errors import FailedGroupsWarning, FastresidError, FastresidWarning
from fastresid.version import __version__

_REFUSED, _GROUPS_FAILED = 2, 3  # exit statuses

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (*demo.COMMANDS, *fit.COMMANDS, *glmm.COMMANDS, *nlme.COMMANDS, *study.COMMANDS, *exporter.COMMANDS):
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"fastresid {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fast, exact diagnostics for fitted mixed models.

    Exit status: 0 done, 2 refused input, 3 finished with some groups failed.
    """


def run(arguments: list[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    failures = []

    def show(message: Any, category: type[Warning], *_: Any, **__: Any) -> None:
        failures.append(issubclass(category, FailedGroupsWarning))
        say(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", FastresidWarning)
        warnings.showwarning = show
        try:
            app(arguments, prog_name="fastresid")
        except FastresidError as error:
            say(f"error: {error}")
            return _REFUSED
        except SystemExit as done:
            if done.code:
                return int(done.code)
    return _GROUPS_FAILED if any(failures) else 0


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("fastresid's commands do not load pandas", name=name)


def main() -> None:
    # Leaving by an exception removes temporary files, which the default action would not.
    for ending in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):  # Windows has no SIGHUP
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))
    # Start-up is most of a small command. Arrow imports pandas if it can, though only Dask and formulas need it here,
    # and the collector walks JAX's modules again and again as they load, and once more at exit.
    if not any(argument.startswith(("--scheduler", "--formula")) for argument in sys.argv):
        sys.meta_path.insert(0, _NoPandas())
    gc.set_threshold(100_000)
    status = run()
    gc.freeze()
    sys.exit(status)
