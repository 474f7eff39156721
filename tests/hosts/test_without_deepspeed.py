"""Most users of the Trainer have none of the other hosts installed."""

import sys

from tests import language
from tests.hosts import hosts
from tests.launch import on_ranks

OTHERS = ["deepspeed", "trl", "peft", "datasets"]


def train_with_the_others_hidden():
    imported = [name for name in [*OTHERS, "accelerate", "transformers"] if name in sys.modules]
    sys.modules.update(dict.fromkeys(OTHERS))
    from accelerate.utils import is_deepspeed_available

    run = hosts.train(hosts.trainer("teacher", args={"use_cpu": True}))
    return run, imported, is_deepspeed_available()


def test_the_trainer_line_needs_only_transformers_and_accelerate():
    ((run, imported, found_deepspeed),) = on_ranks(train_with_the_others_hidden, 1)
    assert not imported and not found_deepspeed
    language.assert_same_run(run, hosts.expected("teacher"))
