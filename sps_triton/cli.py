"""The `sps-triton` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .check import config_file, installed
from .targets.scoring import command as score_command


def _check(arguments: argparse.Namespace) -> int:
    findings = list(installed.check(needs_deepspeed=bool(arguments.configs)))
    for path in arguments.configs:
        findings += [(kind, f"{path}: {text}") for kind, text in config_file.check(path)]
    for kind, text in findings:
        print(f"{kind:8}{text}")
    return int(any(kind == "problem" for kind, _ in findings))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sps-triton", description="Tools for the Polyak optimizers.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    check = commands.add_parser(
        "check",
        help="say whether a DeepSpeed config and the installed versions are supported",
        description="Check the installed versions and any DeepSpeed configs, with no GPU and no network.",
    )
    check.add_argument("configs", type=Path, nargs="*", metavar="CONFIG.json", help="a DeepSpeed config")
    check.set_defaults(run=_check)
    score_command.add_to(commands)
    parsed = parser.parse_args(arguments)
    try:
        return parsed.run(parsed)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"sps-triton {parsed.command}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
