"""The `twinrig` command. Each subcommand reads its options, calls the library and presents the result."""

import os
from collections.abc import Callable

import typer

from twinrig.cli import (
    authorising,
    believing,
    bundling,
    campaigning,
    comparing,
    files,
    gating,
    importing,
    ledgers,
    mapping,
    replaying,
    results,
    rigs,
    running,
    starting,
    suggesting,
    tracking,
    transferring,
    trending,
    tuning,
)
from twinrig.cli.output import guarded

app = typer.Typer(
    help="Hardware-in-the-loop tests with a digital twin. Start with `twinrig demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PANELS: dict[str, tuple[Callable[..., int | None], ...]] = {
    "Run": (running.demo, running.run, replaying.replay, replaying.shrink),
    "Files": (starting.init, files.list_installed, files.lint, files.schema),
    "Rigs": (rigs.doctor, rigs.stop, rigs.emulate),
    "Results": (results.show, results.report, results.export, comparing.compare),
    "Lab": (campaigning.nightly, campaigning.note, trending.trends),
    "Twin": (importing.import_log, believing.calibrate, believing.validate, tracking.track, suggesting.suggest),
    "Region": (mapping.map_study, tuning.tune, transferring.transfer, transferring.experiment),
    "Release": (gating.gate, bundling.keygen, bundling.bundle, bundling.verify),
    "Ledger": (ledgers.ledger, ledgers.explain, authorising.authority),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(_command.__name__.partition("_")[0], rich_help_panel=_panel)(guarded(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        import twinrig

        print(f"twinrig {twinrig.__version__}")
        raise typer.Exit


@app.callback()
def _common(_: bool = typer.Option(False, "--version", help="Print the version.", callback=_print_version)) -> None:
    pass


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, beside a tick that needs the cores
    app(prog_name="twinrig")
