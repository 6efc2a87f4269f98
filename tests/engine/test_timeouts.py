"""How long processes wait for each other. two_processes.py outlasts a real timeout over gloo."""

from datetime import timedelta
from types import SimpleNamespace

from detectron2.utils import comm
from torch import distributed

from cst_d2.engine.timeouts import fit_timeouts


def test_the_gloo_group_beside_nccl_gets_a_timeout_that_grows_with_the_test_sets(monkeypatch):
    timeouts = {}
    monkeypatch.setattr(comm, "get_world_size", lambda: 8)
    monkeypatch.setattr(comm, "_get_global_gloo_group", lambda: "gloo")
    monkeypatch.setattr(distributed, "set_timeout", lambda timeout, group: timeouts.update({group: timeout}))
    assert fit_timeouts([]) == timedelta(hours=1)
    timeout = fit_timeouts([SimpleNamespace(samples=range(18_000))] * 2)
    assert timeout == timedelta(hours=101) and timeouts == {distributed.group.WORLD: timeout, "gloo": timeout}
