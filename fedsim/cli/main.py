"""The `fedsim` command: finds the subcommands, and turns a failure into one message and an exit status.

Commands import what is slow to load only when they are called, so that `--help` is quick.
"""

import sys
from importlib import import_module
from io import TextIOWrapper
from pkgutil import iter_modules
from typing import Any, cast

import typer

from fedsim.cli import commands
from fedsim.errors import FedsimError, InputError
from fedsim.garbage import collect_rarely


def build_app() -> typer.Typer:
    """Each module in `commands` gives a function or Typer group named `command`, or several `COMMANDS`."""
    app = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def describe() -> None:
        """What federated learning will do on phones and IoT devices, before you ship it."""

    named: dict[str, Any] = {}
    for found in iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        if hasattr(module, "COMMANDS"):
            named |= {function.__name__: function for function in module.COMMANDS}
        else:
            named[found.name] = module.command
    for name, command in sorted(named.items()):
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    collect_rarely()
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="fedsim")
    except FedsimError as error:
        print(f"fedsim: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError as error:
        sys.exit(f"fedsim: out of memory: {str(error) or 'the scenario needs more than this machine has'}")
    except OSError as error:
        sys.exit(f"fedsim: {error}")
