"""`sps-triton check`: what would stop a job, found before it waits in a queue. It imports no host."""

import argparse
from pathlib import Path

from . import config_file, installed
from .finding import PROBLEM


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "check",
        help="say whether a DeepSpeed config and the installed versions are supported",
        description="Check the installed versions and any DeepSpeed configs, with no GPU and no network.",
    )
    parser.set_defaults(run=run)
    parser.add_argument("configs", type=Path, nargs="*", metavar="CONFIG.json", help="a DeepSpeed config")


def run(arguments: argparse.Namespace) -> int:
    findings = list(installed.check(needs_deepspeed=bool(arguments.configs)))
    for path in arguments.configs:
        findings += [finding._replace(text=f"{path}: {finding.text}") for finding in config_file.check(path)]
    for kind, text in findings:
        print(f"{kind:8}{text}")
    return int(any(finding.kind == PROBLEM for finding in findings))
