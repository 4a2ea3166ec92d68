from support import torchrun
from support.megatron_cases import EVERY_RELEASE, SINCE_0_20, UP_TO_0_20, suite

runs, test_a_run_is_megatrons_own = suite([*EVERY_RELEASE, *UP_TO_0_20, *SINCE_0_20])


def test_what_release_1_saved_resumes():
    torchrun(2, "-m", "support.megatron_stored")
