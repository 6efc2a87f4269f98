"""A run's outcome in plain words: how well it detects and counts, whether it is too short, and what to run next."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cst_d2.report.record import Record
from cst_d2.runs.folder import SUPERVISED, RunFolder

# From which F1 on, at the run's own thresholds and IoU 0.5: what is said of one class, and of several.
_GRADES = (
    (0.7, "This class works", "These classes work"),
    (0.4, "This class works in part", "These classes work in part"),
    (0.0, "This class does not work yet", "These classes do not work yet"),
)
_FEWEST_OBJECTS = 5  # in the validation images, to judge a class by
_MOST_NAMED = 12  # classes in one sentence
_FEWEST_IMAGES = 12  # in validation, for figures to rely on
_IMPROVING_AP = 2.0  # gained in the second half of a run


@dataclass(frozen=True)
class Verdict:
    """What a run's end and its report say."""

    findings: list[str]
    steps: list[tuple[str, str]]  # advice and its command, the most useful first

    def __str__(self) -> str:
        step_lines = [f"{advice}\n    {command}" for advice, command in self.steps]
        return "\n".join(self.findings + step_lines)


def judge(run: Record, *, shared: bool = False) -> Verdict:
    """Says how a run went, and what to do next.

    Args:
        run: The run, which may be unfinished.
        shared: Whether the verdict goes into a page that others may read. Its commands then show no full path.
    """
    folder = _folder_in_commands(run, shared)
    resume = f"cst-d2 train --out {folder} --resume"
    made_by_train = RunFolder(run.path).request.exists()  # `cst-d2 train` cannot go on with a run of train_net.py

    class_findings, weak_classes = _judge_classes(run)
    progress_findings, needs_longer = _judge_progress(run)
    findings = _judge_starvation(run) + _judge_scores(run) + _judge_unlabeled(run) + class_findings + progress_findings

    steps = []
    if made_by_train and run.steps < run.max_steps:
        steps.append(("Finish it:", resume))
    if made_by_train and needs_longer:
        steps.append(("Train it for twice as long:", f"{resume} SOLVER.MAX_ITER {2 * run.max_steps}"))
    if made_by_train and weak_classes:
        advice = f"Label more images of {_listed(weak_classes[:3])}. This picks them, with boxes to correct:"
        steps.append((advice, f"cst-d2 suggest IMAGES --run {folder} --count 20 --out label_next"))
    steps.append(("To detect objects in new images:", f"cst-d2 predict {folder} IMAGES --out predictions"))
    return Verdict(findings, steps)


def class_counts(cells: list[list[int]]) -> tuple[Counter[int], Counter[int], Counter[int]]:
    """Counts each class's objects, right detections and false ones, from a confusion matrix's (truth, guess, count)."""
    objects = Counter[int]()
    right = Counter[int]()
    false = Counter[int]()
    for truth, guess, count in cells:
        objects[truth] += count
        if truth == guess:
            right[guess] += count
        else:
            false[guess] += count
    return objects, right, false


def _folder_in_commands(run: Record, shared: bool) -> str:
    """Returns the run's folder as a shell would take it: relative to the current one, if it lies in that."""
    folder = run.path.resolve()
    if folder.is_relative_to(Path.cwd()):
        return shlex.quote(f"./{folder.relative_to(Path.cwd())}")
    return "RUN" if shared else shlex.quote(str(folder))


def _listed(items: list[str]) -> str:
    named = ", ".join(items[:_MOST_NAMED])
    return f"{named} and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else named


def _judge_starvation(run: Record) -> list[str]:
    """Returns a finding if the teachers have lately labelled too few objects."""
    starved = run.curves.get("pseudo/starved")
    if starved is None or not starved[-1, 1]:
        return []
    finding = "The run was starved: its teachers labelled too few objects, and the rest were learned as background."
    threshold = run.curves["pseudo/matching_threshold"][-1, 1]
    if 0 < threshold < run.settings["SEMISUPNET.BBOX_THRESHOLD"]:
        return [f"{finding} SEMISUPNET.BBOX_THRESHOLD {threshold:.2g} would match the labelled images."]
    return [f"{finding} Lengthen SEMISUPNET.BURN_UP_STEP."]


def _judge_scores(run: Record) -> list[str]:
    """Returns findings on the default network's AP and counts, with their intervals where the run has them."""
    scores = run.scores
    if "AP_interval" not in scores:  # it has no scores, or is of an earlier version
        return []
    images = f"{scores['images']:,} validation image{'s' if scores['images'] > 1 else ''}"
    if not scores["AP_interval"]:
        return [f"AP is {scores['AP']:.1f} on {images}. Too few show objects to know how well it detects or counts."]

    low, high = scores["AP_interval"]
    findings = [f"AP is {scores['AP']:.1f} on {images}, with a 95% interval of {low:.0f} to {high:.0f}."]
    counting = scores["cross_validated"]
    if counting["interval"]:
        low, high = counting["interval"]
        findings.append(
            f"On new images like these, expect the total count to be off by {low:+.0%} to {high:+.0%} (95% interval), "
            f"and that of one image by about {counting['count_mae']:.1f} objects."
        )
    else:
        findings.append("It counts no object in the validation images.")
    if scores["images"] < _FEWEST_IMAGES:
        findings.append("These are too few images to know either well. Check on more with `cst-d2 eval`.")
    return findings


def _judge_unlabeled(run: Record) -> list[str]:
    """Returns a finding on what the unlabelled images added, if the run has a control to compare with."""
    gain = run.results.get(SUPERVISED, {}).get("gain")
    if not gain:
        return []
    scored_step = run.results[gain["network"]].get("step")
    if scored_step is not None and scored_step <= run.burn_in:
        finding = f"The scores are of step {scored_step:,}, before any unlabelled image was trained on"
        ap_curve = run.curves.get(f"{gain['network']}/AP")
        if ap_curve is not None and ap_curve[-1, 0] > run.burn_in:
            return [f"{finding}. No later step, with those images, has scored higher."]
        return [f"{finding}, so what those add is not known yet."]

    ap_with = run.results[gain["network"]]["AP"]
    ap_without = run.results[SUPERVISED]["AP"]
    change = f"added {gain['AP']:.1f}" if gain["AP"] >= 0 else f"cost {-gain['AP']:.1f}"
    sentences = [f"The unlabelled images {change} AP: {ap_with:.1f} with them, and {ap_without:.1f} without."]
    if gain["interval"]:
        low, high = gain["interval"]
        chance = ", so the difference may be chance" if low <= 0 <= high else ""
        sentences.append(f"The 95% interval over the validation images is {low:+.1f} to {high:+.1f}{chance}.")
    else:
        sentences.append("There are too few validation images to say how sure that is.")
    if run.network == SUPERVISED:
        sentences.append("So the network that was trained without them is the default.")
    return [" ".join(sentences)]


def _judge_classes(run: Record) -> tuple[list[str], list[str]]:
    """Returns findings on all classes, and the names of those that need more labels, the weakest first."""
    if not run.validation:
        return [], []
    objects, right, false = class_counts(run.validation["confusion"])
    f1 = {
        index: 2 * right[index] / (objects[index] + right[index] + false[index])
        for index in range(len(run.classes))
        if objects[index] >= _FEWEST_OBJECTS
    }
    best_first = sorted(f1, key=lambda index: -f1[index])

    findings = []
    ungraded = best_first
    for least_f1, of_one, of_several in _GRADES:
        graded = [index for index in ungraded if f1[index] >= least_f1]
        ungraded = ungraded[len(graded) :]
        named = [
            f"{run.classes[index]} ({right[index]} of {objects[index]} found, {false[index]} false)" for index in graded
        ]
        if named:
            findings.append(f"{of_several if len(named) > 1 else of_one}: {_listed(named)}.")
    rare_classes = [name for index, name in enumerate(run.classes) if index not in f1]
    if rare_classes:
        findings.append(f"The validation images show too few objects to judge {_listed(rare_classes)}.")

    working_f1 = _GRADES[0][0]
    return findings, [run.classes[index] for index in reversed(best_first) if f1[index] < working_f1]


def _judge_progress(run: Record) -> tuple[list[str], bool]:
    """Returns a finding on how far the run has come, and whether a longer one is likely to be better.

    The end of the AP curve cannot tell, since it flattens as the learning rate falls to 0. So this looks at the run's
    length, and at all that its second half has added, the fall of the learning rate included.
    """
    if run.steps < run.max_steps:
        return [f"The run has taken {run.steps:,} of its {run.max_steps:,} steps."], False
    ap_curve = run.curves.get(f"{run.network}/AP")
    if ap_curve is None:
        cause = "has not been scored yet" if run.settings.get("DATASETS.TEST") else "had no validation images"
        return [f"The run {cause}, so how well it works is not known."], False
    if 2 * run.max_steps <= run.usual_steps:
        length = f"{run.max_steps:,} steps, where its preset takes {run.usual_steps:,} or more"
        return [f"The run was short: {length}. A longer one is likely to be better."], True
    if len(ap_curve) == 1:
        return [], False
    if run.scores.get("images", 0) < _FEWEST_IMAGES:
        return ["The validation images are too few to tell whether a longer run would be better."], False

    steps, aps = ap_curve.T
    middle = np.abs(steps[:-1] - steps[-1] / 2).argmin()
    earlier_ap, final_ap = aps[: middle + 1].max(), aps[-1]
    change = f"AP went from {earlier_ap:.1f} by step {steps[middle]:,.0f} to {final_ap:.1f} at the end"
    if final_ap - earlier_ap >= _IMPROVING_AP:
        return [f"{change}, so a longer run may add more."], True
    return [f"{change}, so more labels are likely to add more than a longer run."], False
