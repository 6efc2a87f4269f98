"""When the students' gradients are summed over the processes. test_launch.py runs it over gloo."""

from unittest import mock

import pytest
from helpers import random_batch, tiny_config

from cst_d2.engine.jobs import build_trainer


@pytest.mark.parametrize(("unlabeled", "terms"), [(False, 2), (True, 4)])
def test_each_student_has_one_all_reduce_and_the_first_runs_beside_the_last_backward(
    unlabeled, terms, shapes, monkeypatch
):
    trainer, events, sizes = build_trainer(tiny_config()), [], []

    def all_reduce(gradient, async_op):
        events.append("start" if async_op else "block"), sizes.append(len(gradient))
        return mock.Mock(wait=lambda: events.append("wait"))

    monkeypatch.setattr("cst_d2.solver.optimizer.comm.get_world_size", lambda: 2)
    monkeypatch.setattr("cst_d2.solver.optimizer.distributed.all_reduce", all_reduce)
    monkeypatch.setattr(trainer.student_optimizer, "backward", lambda loss: events.append("backward"))
    trainer.run_step([random_batch(unlabeled=unlabeled)] * 3)
    assert events == ["backward"] * (3 * terms - 1) + ["start", "backward", "start", "wait", "wait"]
    assert sizes == [sum(each.numel() for each in trainer.model.students[0].parameters() if each.requires_grad)] * 2
