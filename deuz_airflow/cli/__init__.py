"""The `deuz` command. Each subcommand is the function `command` in the module of its name."""

import signal
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import typer

COMMANDS = {
    "demo": "Run an example DAG in real Airflow, with no key and no set-up.",
    "estimate": "Say what a run would send and cost. Needs no key.",
    "run": "Send a table through a model, and write it as Parquet.",
    "embed": "Give each row of a table a vector, and write it as Parquet.",
    "status": "Show where an output, or a folder of outputs, stands.",
    "report": "Write one HTML page about an output or a folder of outputs.",
    "compare": "Put outputs side by side: accuracy, cost, and where they differ.",
    "export": "Load an output into a database or a Delta table.",
    "cancel": "Stop a run, and cancel its open batches.",
    "resolve": "List a run's unsettled batches, or attach or abandon one.",
    "budget": "Show shared budgets, or sweep their stale holds.",
    "simulator": "Serve the simulated providers on this machine.",
}


def main() -> None:
    app = typer.Typer(
        help="Send a table through an LLM batch API, and get it back with an answer and a cost on every row.",
        no_args_is_help=True,
        add_completion=False,
        # Plain help appears twice as fast as Rich's.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    # Only the chosen command is imported, so that the list of commands does not wait for Arrow and pydantic.
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    for name, summary in COMMANDS.items():
        app.command(name, short_help=summary)(_load(name) if name == chosen else lambda: None)
    if isinstance(sys.stdout, TextIOWrapper):
        # A cell that the terminal's encoding lacks must not fail a run that has been paid for.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="deuz")


def _load(name: str) -> Any:
    try:
        return import_module(f"{__name__}.{name}").command
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
