"""Runs an unedited script as if it began with `import sps_triton`.

torchrun -m sps_triton.run train.py ...
deepspeed --module sps_triton.run --optimizer SPSAdam train.py ...
"""

import argparse
import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import requeue
from .hosts.deepspeed import config
from .hosts.trainer import use_optimizer
from .hosts.trainer.time_limit import follow_job
from .optim import PolyakOptimizer

_NAMES = ", ".join(rule.__name__ for rule in config.RULES)
# Each takes a value. The first word that is neither one of them nor its value begins the script's part.
_OPTIONS = {
    "--optimizer": f"make the script's Trainer use one of {_NAMES}",
    "--optimizer-params": """its arguments, as in a DeepSpeed config: '{"target": {"teacher": "NAME"}}'""",
    "--local_rank": "passed on to the script (DeepSpeed's launcher puts it first)",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sps_triton.run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a training script, with the Polyak optimizers known to its libraries.",
        allow_abbrev=False,
    )
    for name, meaning in _OPTIONS.items():
        parser.add_argument(name, help=meaning)
    return parser


def _split(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Our options, and the script with its arguments. argparse would also read, and alter, the latter."""
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] != "-m":
        end += 2 if words[end] in _OPTIONS else 1
    return words[:end], words[end:]


def _choose(name: str, params: str | None) -> None:
    rule = config.rule_named(name)
    if rule is None:
        raise ValueError(f"--optimizer {name} is not valid: use one of {_NAMES}.")
    try:
        given = json.loads(params or "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"--optimizer-params {params!r} is not JSON: {error}.") from None
    config.check_config({"optimizer": {"type": name, "params": given}})
    use_optimizer(rule, **config.optimizer_options(given))
    _refuse_another_first_step(rule.__name__)


def _refuse_another_first_step(name: str) -> None:
    """A script with no Trainer would otherwise train with its own optimizer, and say nothing."""
    stepped = False

    def check(optimizer: Optimizer, *_: object) -> None:
        nonlocal stepped
        if not (stepped or isinstance(optimizer, PolyakOptimizer)):
            raise RuntimeError(
                f"--optimizer {name} reaches only a Trainer, and the script steps its own "
                f"{type(optimizer).__name__}: build sps_triton.{name} in its place, or name {name} in the "
                "DeepSpeed config, and drop --optimizer."
            )
        stepped = True

    register_optimizer_step_pre_hook(check)


def main(words: Sequence[str]) -> None:
    parser = _parser()
    ours, command = _split(words)
    options = parser.parse_args(ours)
    as_module = "-m" in command[:1]
    if len(command) <= as_module:
        parser.error("name the script to run, or a module after -m.")
    program, *arguments = command[as_module:]
    if not as_module and not Path(program).is_file():
        parser.error(f"there is no script {program!r} in {Path.cwd()}.")

    if options.optimizer is not None:
        try:
            _choose(options.optimizer, options.optimizer_params)
        except ValueError as error:
            parser.error(str(error))
    elif options.optimizer_params is not None:
        parser.error("--optimizer-params needs --optimizer.")
    if (folder := requeue.job_folder()) is not None:
        follow_job(folder)

    if options.local_rank is not None:
        arguments.insert(0, f"--local_rank={options.local_rank}")
    sys.argv[1:] = arguments
    if as_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    # Python looks for imports beside a script, and `-m` has put the working directory in that place.
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(program).resolve().parent)
    runpy.run_path(str(Path(program).absolute()), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
