"""How long the processes of a job wait for each other."""

from collections.abc import Sequence
from datetime import timedelta

from detectron2.utils import comm
from torch import distributed

from cst_d2.structures.dataset import Dataset

PATIENCE = timedelta(hours=1)  # before the size of the job is known
_PER_TEST_IMAGE = timedelta(seconds=10)


def fit_timeouts(test_sets: Sequence[Dataset]) -> timedelta:
    """Lets the processes wait as long as an evaluation on `test_sets` may take. Every process must call this.

    They wait for the slowest one's share of the images, and then while the first scores all of them. A long timeout
    does not hide a process that dies, since the launcher then ends the others.

    Returns:
        The timeout, for process groups that are made later.
    """
    timeout = PATIENCE + _PER_TEST_IMAGE * sum(len(dataset.samples) for dataset in test_sets)
    if comm.get_world_size() > 1:
        # Beside NCCL, Detectron2 gathers over a gloo group of its own, which it makes with PyTorch's default timeout.
        for group in (distributed.group.WORLD, comm._get_global_gloo_group()):
            distributed.set_timeout(timeout, group)
    return timeout
