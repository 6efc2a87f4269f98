import sys

import pytest
from helpers import run_python

LATE_CHILD = """
import multiprocessing, os, time
from cst_d2.utils.hardware import end_with_parent

def child(parent):
    while os.getppid() == parent:
        time.sleep(0.01)
    print("orphaned", flush=True)
    end_with_parent()
    print("still here", flush=True)

multiprocessing.get_context("fork").Process(target=child, args=(os.getpid(),)).start()
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_a_worker_whose_parent_died_before_it_started_ends_too():
    assert run_python("-c", LATE_CHILD).stdout == "orphaned\n"
