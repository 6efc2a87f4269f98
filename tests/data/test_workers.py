import cv2
import numpy as np
import pytest
from helpers import tiny_config

from cst_d2.data.workers import loading

LARGE = np.zeros((1000, 1000, 3), np.uint8)  # OpenCV spreads the work on it over its threads


class ThreadCounts:
    """Each item uses OpenCV, and is the number of threads that it had for that."""

    def __getitem__(self, _):
        cv2.resize(LARGE, (1500, 1500))
        return cv2.getNumThreads()


@pytest.mark.parametrize("workers", [0, 1])
def test_workers_use_one_opencv_thread_and_the_host_keeps_its_own(workers):
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        assert ThreadCounts()[0] == 3  # the host's threads are now running, and a fork would lose them
        with loading(ThreadCounts(), tiny_config(f"DATALOADER.NUM_WORKERS {workers}"), range(3)) as counts:
            assert cv2.getNumThreads() == 3
            assert list(counts) == [1 if workers else 3] * 3
        assert ThreadCounts()[0] == 3
    finally:
        cv2.setNumThreads(before)
