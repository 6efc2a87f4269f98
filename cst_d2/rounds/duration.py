"""Estimates how long the rounds will take, from a few seconds' timing of each member."""

from collections.abc import Sequence

from cst_d2.config.schedule import epochs_to_steps
from cst_d2.planning.timing import measure_speed
from cst_d2.rounds.members import MemberPlan

_MOST_UNTIMED_STEPS = 40  # of all trainings together, which then take little longer than timing them would


def expected_seconds(trainings: Sequence[tuple[MemberPlan, int]]) -> float | None:
    """Returns the time for training the members and for their predictions, without masks; None for a few steps.

    Args:
        trainings: A member and a round's number, for each training that is still to do.
    """
    configs = [plan.config(tuning=round_number > 0) for plan, round_number in trainings]
    for (plan, _), cfg in zip(trainings, configs, strict=True):
        epochs_to_steps(cfg, len(plan.selection.labeled.samples))
    if sum(cfg.SOLVER.MAX_ITER for cfg in configs) <= _MOST_UNTIMED_STEPS:
        return None

    speeds = {}
    seconds = 0.0
    for (plan, _), cfg in zip(trainings, configs, strict=True):
        if plan.name not in speeds:
            speeds[plan.name] = measure_speed(cfg, plan.selection, plan.processes)
        speed = speeds[plan.name]
        val_count = len(plan.selection.val.samples)
        predicted_count = val_count + len(plan.selection.unlabeled.samples)
        image_seconds = speed.tiles * (speed.encode_whole + cfg.SEMISUPNET.PAIRS * speed.detect)
        seconds += speed.run_seconds(cfg, val_count, plan.processes) + predicted_count * image_seconds
    return seconds
