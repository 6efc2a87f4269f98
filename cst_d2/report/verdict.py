"""A run's outcome in plain words: which classes work, whether it was still improving, and what to run next."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cst_d2.report.record import Record
from cst_d2.runs.folder import SUPERVISED, RunFolder

# From which F1 on, at the run's own threshold and IoU 0.5: what is said of one class, and of several.
_GRADES = (
    (0.7, "This class works", "These classes work"),
    (0.4, "This class works in part", "These classes work in part"),
    (0.0, "This class does not work yet", "These classes do not work yet"),
)
_FEWEST_OBJECTS = 5  # in the validation images, to judge a class by
_MOST_NAMED = 12  # classes in one sentence
_IMPROVING = 1.0  # AP gained in the last quarter of the run


@dataclass(frozen=True)
class Verdict:
    findings: list[str]
    steps: list[tuple[str, str]]  # advice and its command, the most useful first

    def __str__(self) -> str:
        return "\n".join([*self.findings, *(f"{advice}\n    {command}" for advice, command in self.steps)])


def class_counts(cells: list[list[int]]) -> tuple[Counter[int], Counter[int], Counter[int]]:
    """By class: objects, right detections and false ones, from a confusion matrix's (truth, guess, count) cells."""
    objects, right, false = Counter[int](), Counter[int](), Counter[int]()
    for truth, guess, count in cells:
        objects[truth] += count
        (right if truth == guess else false)[guess] += count
    return objects, right, false


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_MOST_NAMED]) + f" and {len(items) - _MOST_NAMED} more" * (len(items) > _MOST_NAMED)


def _judge_classes(run: Record) -> tuple[list[str], list[str]]:
    """Sentences about all classes, and the names of those that need more labels, the weakest first."""
    if not run.validation:
        return [], []
    objects, right, false = class_counts(run.validation["confusion"])
    judged = [index for index in range(len(run.classes)) if objects[index] >= _FEWEST_OBJECTS]
    f1 = {index: 2 * right[index] / (objects[index] + right[index] + false[index]) for index in judged}
    sentences, left = [], sorted(judged, key=lambda index: -f1[index])
    weak = [run.classes[index] for index in reversed(left) if f1[index] < _GRADES[0][0]]
    for least, one, several in _GRADES:
        graded, left = [each for each in left if f1[each] >= least], [each for each in left if f1[each] < least]
        named = [
            f"{run.classes[each]} ({right[each]} of {objects[each]} found, {false[each]} false)" for each in graded
        ]
        sentences += [f"{several if len(named) > 1 else one}: {_listed(named)}."] * bool(named)
    if rare := [name for index, name in enumerate(run.classes) if index not in f1]:
        sentences.append(f"The validation images show too few objects to judge {_listed(rare)}.")
    return sentences, weak


def _judge_unlabeled(run: Record) -> list[str]:
    if not (gain := run.results.get(SUPERVISED, {}).get("gain")):
        return []
    with_them, without = (run.results[name]["AP"] for name in (gain["network"], SUPERVISED))
    change = f"added {gain['AP']:.1f}" if gain["AP"] >= 0 else f"cost {-gain['AP']:.1f}"
    sentences = [f"The unlabelled images {change} AP: {with_them:.1f} with them, and {without:.1f} without."]
    if not gain["interval"]:
        sentences.append("There are too few validation images to say how sure that is.")
    else:
        low, high = gain["interval"]
        chance = ", so the difference may be chance" * (low <= 0 <= high)
        sentences.append(f"The 95% interval over the validation images is {low:+.1f} to {high:+.1f}{chance}.")
    sentences += ["So the network that was trained without them is the default."] * (run.network == SUPERVISED)
    return [" ".join(sentences)]


def judge(run: Record, *, shared: bool = False) -> Verdict:
    """A verdict that may be `shared` calls the folder RUN, unless it lies in the current one, to show no full path."""
    place, here = run.path.resolve(), Path.cwd()
    outside = "RUN" if shared else str(place)
    folder = shlex.quote(f"./{place.relative_to(here)}" if place.is_relative_to(here) else outside)
    own = RunFolder(run.path).request.exists()  # `cst-d2 train` made it
    resume = f"cst-d2 train --out {folder} --resume"
    predict = f"cst-d2 predict {folder} IMAGES --out predictions"
    findings, weak = _judge_classes(run)
    findings, steps = _judge_unlabeled(run) + findings, []
    scores = run.curves.get(f"{run.network}/AP")
    if run.steps < run.max_steps:
        findings.append(f"The run has taken {run.steps:,} of its {run.max_steps:,} steps.")
        steps += [("Finish it:", resume)] * own
    elif scores is None:
        findings.append("The run had no validation images, so how well it works is not known.")
    elif len(scores) > 1:
        *earlier, (end, last) = scores.tolist()
        step, before = min(earlier, key=lambda score: abs(score[0] - 0.75 * end))
        improving = last - before >= _IMPROVING and last == float(scores[:, 1].max())
        trend = "was still improving" if improving else "had stopped improving"
        findings.append(f"It {trend}: AP went from {before:.1f} at step {step:,.0f} to {last:.1f} at the end.")
        steps += [("Train it for twice as long:", f"{resume} SOLVER.MAX_ITER {2 * run.max_steps}")] * (
            improving and own
        )
    if weak and own:
        advice = f"Label more images of {_listed(weak[:3])}. This picks them, with boxes to correct:"
        steps.append((advice, f"cst-d2 suggest IMAGES --run {folder} --count 20 --out label_next"))
    return Verdict(findings, [*steps, ("To detect objects in new images:", predict)])
