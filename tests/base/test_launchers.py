import pytest

from loadstone import OptionError
from loadstone.base.launchers import LaunchInfo, launch_info, rendezvous

SRUN = {
    "SLURM_PROCID": "13",
    "SLURM_NTASKS": "14",
    "SLURM_STEP_NUM_TASKS": "14",
    "SLURM_LOCALID": "5",
    "SLURM_NODEID": "1",
    "SLURM_STEP_TASKS_PER_NODE": "8,6",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "rack[2-3]n[03,07-09],login",
}


def test_rank_13_on_the_second_node():
    assert launch_info(SRUN) == LaunchInfo("Slurm", 13, 14, 5, 6)
    assert launch_info(SRUN | {"PMI_RANK": "13", "PMI_SIZE": "14"}).local_rank == 5


def test_a_batch_script_that_launched_no_ranks_is_one_process():
    assert (
        launch_info({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"})
        == LaunchInfo()
    )


def test_torchrun_within_slurm_wins():
    inner = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert launch_info(SRUN | inner) == LaunchInfo("torchrun", 3, 4, 1, 2)


def test_every_rank_of_a_step_finds_one_address_and_another_step_another_port():
    first = SRUN | {"SLURM_PROCID": "0", "SLURM_NODEID": "0"}
    later = SRUN | {"SLURM_STEP_ID": "1"}
    ours, theirs, others = (rendezvous(launch_info(each), each) for each in (SRUN, first, later))
    assert ours == theirs
    assert ours[0] == "rack2n03"
    assert ours[1] != others[1]


def test_an_unknown_address_is_asked_for():
    with pytest.raises(OptionError, match="MASTER_ADDR"):
        rendezvous(LaunchInfo("torchrun", 1, 4, 1, 2), {})


@pytest.mark.parametrize(("rank", "message"), [("one", "no whole number"), ("2", "not below")])
def test_senseless_variables_are_named(rank, message):
    with pytest.raises(OptionError, match=f"RANK.*{message}"):
        launch_info({"RANK": rank, "WORLD_SIZE": "2"})
