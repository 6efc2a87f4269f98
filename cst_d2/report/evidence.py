"""What the report shows that takes a model or the images: the default network's mistakes, and pseudo-labels."""

import base64
import hashlib
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from PIL import Image

from cst_d2.data.samples import readable, spread
from cst_d2.evaluation.diagnostics import Audit, pseudo_label
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.matching import FALSE_ALARM, IN_CROWD, match_objects
from cst_d2.evaluation.results import default_network
from cst_d2.outputs.drawing import draw
from cst_d2.report.ancestors import earlier_scores
from cst_d2.runs.folder import FUSED, RunFolder
from cst_d2.semisup.cycle import CycleSelfTraining
from cst_d2.structures.boxes import areas, box_iou
from cst_d2.structures.dataset import Sample, as_arrays
from cst_d2.structures.detections import Detections
from cst_d2.utils.files import write_json

_GALLERY, _GALLERY_SIDE, _CAPTIONS = 8, 400, 12
_EXAMPLES, _EXAMPLE_SIDE = 4, 320
_WORST, _WORST_PER_IMAGE, _CROP_SIDE = 12, 2, 200


@dataclass(frozen=True)
class _Mistake:
    sample: Sample
    box: np.ndarray
    category: int
    severity: float  # a false positive's score; a missed object's share of its image
    cause: str


def save_evidence(
    folder: RunFolder,
    cfg: CfgNode,
    model: CycleSelfTraining,
    evaluation: Evaluation | None,
    audit: Audit | None,
    unlabeled: list[Sample],
    classes: list[str],
) -> None:
    """Write evidence.json: counts and small JPEG pictures, so that the report needs no model and no data."""
    validation = None
    if evaluation:
        network = default_network(cfg, evaluation.results)
        examples = list(_examples(evaluation, {network, "teacher1", FUSED}))
        validation = mistakes_of(network, evaluation) | {"network": network, "examples": examples}
        validation["earlier"] = earlier_scores(folder, evaluation.dataset, evaluation.detections[network])
    evidence = {
        "classes": classes,
        "validation": validation,
        "gallery": list(_gallery(cfg, model, unlabeled)),
        "by_consistency": audit.by_consistency() if audit and cfg.SEMISUPNET.DCR.ENABLED else [],
    }
    write_json(folder.evidence, evidence, indent=None)


def mistakes_of(network: str, evaluation: Evaluation, kept: Sequence[Detections] | None = None) -> dict[str, Any]:
    """The confusion counts and worst mistakes of the detections `kept`, by default those above the threshold."""
    samples, classes = evaluation.dataset.samples, evaluation.dataset.classes
    figures = evaluation.results[network]
    confusion: Counter[tuple[int, int]] = Counter()
    false_positives: list[_Mistake] = []
    misses: list[_Mistake] = []
    counts = np.zeros((len(samples), 2, len(classes)), int)  # labelled and counted
    detections = evaluation.detections[network]
    kept = kept or [each.above(figures["threshold"]) for each in detections]
    for sample, everything, found, (labeled, counted) in zip(samples, detections, kept, counts, strict=True):
        matches = match_objects(found, sample)
        np.add.at(labeled, as_arrays(sample.objects)[1], 1)
        np.add.at(counted, found.classes[matches != IN_CROWD], 1)
        wrong = found[matches == FALSE_ALARM]
        missed = replace(sample, annotations=tuple(each for at, each in enumerate(sample.objects) if at not in matches))
        confusion.update((category, category) for category in found.classes[matches >= 0].tolist())
        confusion.update(_confusions(wrong, missed, len(classes)))
        false_positives += _false_positives(wrong, sample, classes)
        misses += _misses(missed, found, everything, classes)
    content = sorted(repr((Path(each.file).name, [(a.box, a.category) for a in each.annotations])) for each in samples)
    return {
        "fingerprint": hashlib.sha256("".join(content).encode()).hexdigest(),
        "scores": {key: figures[key] for key in ("AP", "threshold", "images")},
        "confusion": sorted([truth, guess, count] for (truth, guess), count in confusion.items()),
        "counts": [_counting_error(*own.T) for own in (*counts.transpose(2, 0, 1), counts.sum(axis=2))],
        "false_positives": _worst(false_positives),
        "misses": _worst(misses),
    }


def _counting_error(labeled: np.ndarray, counted: np.ndarray) -> dict[str, float]:
    """From the two counts (N,) of each image: their totals, the mean absolute error, and the share without error."""
    errors = np.abs(counted - labeled)
    totals = {"labeled": int(labeled.sum()), "counted": int(counted.sum())}
    return totals | {"MAE": float(errors.mean()), "exact": float((errors == 0).mean())}


def _examples(evaluation: Evaluation, networks: set[str]) -> Iterator[dict[str, str]]:
    """A few images, the same for every run, with their labels and with the detections of `networks`."""
    samples = evaluation.dataset.samples
    shown = sorted((sample for sample in samples if sample.objects), key=lambda sample: Path(sample.file).name)
    for sample, image in readable(spread(shown, _EXAMPLES)):
        boxes, truths = as_arrays(sample.objects)
        drawn = {"labels": Detections(boxes, np.ones(len(boxes)), truths)}
        for network in evaluation.detections.keys() & networks:
            found = evaluation.detections[network][samples.index(sample)]
            drawn[network] = found.above(evaluation.results[network]["threshold"])
        yield {"file": sample.file} | {
            name: _jpeg(draw(image, drawn[name], [""] * len(drawn[name]), long_side=_EXAMPLE_SIDE))
            for name in sorted(drawn)
        }


def _confusions(wrong: Detections, missed: Sample, background: int) -> list[tuple[int, int]]:
    """(true, detected) classes, from what is left once the right detections have taken their objects."""
    truths = [each.category for each in missed.annotations]
    matches = match_objects(wrong, missed, same_class=False).tolist()
    guesses = zip(matches, wrong.classes.tolist(), strict=True)
    pairs = [(truths[at] if at >= 0 else background, guess) for at, guess in guesses]
    return pairs + [(truth, background) for at, truth in enumerate(truths) if at not in matches]


def _false_positives(wrong: Detections, sample: Sample, classes: Sequence[str]) -> Iterator[_Mistake]:
    boxes, truths = as_arrays(sample.objects)
    overlaps = box_iou(wrong.boxes, boxes)
    for box, score, guess, iou in zip(wrong.boxes, wrong.scores, wrong.classes, overlaps, strict=True):
        own = iou[truths == guess].max(initial=0)
        if own >= 0.5:
            cause = "duplicate"
        elif iou.max(initial=0) >= 0.5:
            cause = f"labelled as {classes[truths[iou.argmax()]]}"
        else:
            cause = f"misplaced, IoU\u00a0{min(own, 0.49):.2f}" if own >= 0.1 else "no label here"
        yield _Mistake(sample, box, int(guess), float(score), f"score {score:.2f}, {cause}")


def _misses(missed: Sample, found: Detections, everything: Detections, classes: Sequence[str]) -> Iterator[_Mistake]:
    boxes, truths = as_arrays(missed.annotations)
    shares = areas(boxes) / max(1, missed.width * missed.height)
    over, over_any = box_iou(boxes, found.boxes) >= 0.5, box_iou(boxes, everything.boxes) >= 0.5
    for box, truth, share, sure, any_score in zip(boxes, truths, shares, over, over_any, strict=True):
        if len(guesses := found[sure]):
            guess = guesses.classes[guesses.scores.argmax()]
            cause = "merged with a neighbour" if guess == truth else f"detected as {classes[guess]}"
        elif len(scores := everything.scores[any_score & (everything.classes == truth)]):
            cause = f"scored only {scores.max():.2f}"
        else:
            cause = "not detected"
        yield _Mistake(missed, box, int(truth), float(share), cause)


def _worst(mistakes: list[_Mistake]) -> list[dict[str, Any]]:
    shown: list[dict[str, Any]] = []
    uses: Counter[str] = Counter()
    for mistake in sorted(mistakes, key=lambda each: -each.severity):
        uses[mistake.sample.file] += 1
        for sample, image in readable([mistake.sample] if uses[mistake.sample.file] <= _WORST_PER_IMAGE else []):
            jpeg = _jpeg(_crop(image, mistake))
            shown.append({"file": sample.file, "class": mistake.category, "cause": mistake.cause, "jpeg": jpeg})
        if len(shown) == _WORST:
            break
    return shown


def _crop(image: np.ndarray, mistake: _Mistake) -> Image.Image:
    """A square about twice the box's size, as far as the image allows."""
    box, size = mistake.box, np.array(image.shape[1::-1])
    sides = np.minimum(size, max(64, round(2 * (box[2:] - box[:2]).max())))
    corner = ((box[:2] + box[2:] - sides) / 2).clip(0, size - sides).astype(int)
    (left, top), (right, bottom) = corner, corner + sides
    inside = Detections((box - np.tile(corner, 2))[None], np.ones(1), np.array([mistake.category]))
    return draw(image[top:bottom, left:right], inside, [""], long_side=_CROP_SIDE)


def _gallery(cfg: CfgNode, model: CycleSelfTraining, unlabeled: list[Sample]) -> Iterator[dict[str, Any]]:
    for sample, image in readable(spread(unlabeled, _GALLERY)):
        found, consistency = pseudo_label(cfg, model, image)
        weights = consistency.tolist() if cfg.SEMISUPNET.DCR.ENABLED else None
        captions = [""] * len(found)
        for index in np.argsort(weights or [])[:_CAPTIONS]:  # more would hide the image
            captions[index] = f"{consistency[index]:.2f}"
        jpeg = _jpeg(draw(image, found, captions, long_side=_GALLERY_SIDE, text_size=16))
        yield {"file": sample.file, "classes": found.classes.tolist(), "consistency": weights, "jpeg": jpeg}


def _jpeg(picture: Image.Image) -> str:
    picture.save(buffer := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
