"""The launchers that are started on each node, with real ranks."""

import os

from sps_triton import SPSAdam
from tests.integrations import jobs


def test_torchrun_joins_two_nodes_and_passes_arguments_unchanged(tmp_path):
    ranks = jobs.on_two_nodes("torchrun.sh", tmp_path, jobs.SCRIPTS / "with_torch.py", *jobs.AWKWARD)
    for rank in ranks:
        assert rank["ranks"] == 2
        assert rank["arguments"] == jobs.AWKWARD
        assert rank["environment"]["TRITON_CACHE_DIR"] == f"/tmp/sps-triton-{os.getuid()}/triton"
        assert rank["environment"]["NUMBA_CACHE_DIR"] == f"/tmp/sps-triton-{os.getuid()}/numba"
        assert rank["environment"]["HF_HUB_OFFLINE"] == "1"


def test_accelerate_gives_an_unedited_trainer_script_the_optimizer(tmp_path):
    script = jobs.SCRIPTS / "with_trainer.py"
    for rank in jobs.on_two_nodes("accelerate.sh", tmp_path, *jobs.USE_SPSADAM, script, *jobs.AWKWARD):
        assert rank["arguments"] == jobs.AWKWARD
        assert rank["environment"]["WORLD_SIZE"] == "2"
        jobs.assert_matches_one_process(rank["weights"], SPSAdam)
