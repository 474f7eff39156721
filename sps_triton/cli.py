"""The `sps-triton` command."""

import argparse
import sys
from collections.abc import Callable, Sequence

from . import check
from .targets.scoring import command as score_command

# Each adds its parser, and sets `run` to a function of the parsed arguments that returns the exit status.
COMMANDS: tuple[Callable[["argparse._SubParsersAction[argparse.ArgumentParser]"], None], ...] = (
    check.add_to,
    score_command.add_to,
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sps-triton", description="Tools for the Polyak optimizers.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for add_to in COMMANDS:
        add_to(commands)
    parsed = parser.parse_args(arguments)
    try:
        return parsed.run(parsed)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"sps-triton {parsed.command}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
