from dataclasses import replace

import numpy as np
import pytest

from cst_d2.evaluation.coco import coco_ap, partial_aps
from cst_d2.evaluation.intervals import ap_interval
from cst_d2.evaluation.matching import Verdicts
from cst_d2.evaluation.scores import at_threshold, score, tune_thresholds
from cst_d2.evaluation.thresholds import choose_thresholds
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.structures.detections import Detections

NO_IMAGES = Verdicts.of([], [])


def image(rows, name="a.png"):
    """Gives a sample and its detections from rows of a class, whether there is an object, and a score or None."""
    boxes = [(20.0 * at, 0.0, 20.0 * at + 10, 10.0) for at in range(len(rows))]
    labels = tuple(Annotation(box, row[0]) for box, row in zip(boxes, rows, strict=True) if row[1])
    table = np.reshape([(*box, row[2], row[0]) for box, row in zip(boxes, rows, strict=True) if row[2]], (-1, 6))
    return Sample(name, 9999, 10, labels), Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def drawn(rng, count, scales=(1.0,)):
    """Images whose objects score about 0.6 and whose clutter about 0.3, times a scale for each class."""
    images = []
    for at in range(count):
        rows = []
        for category, scale in enumerate(scales):
            for is_object, mean, number in ((True, 0.6, 1 + rng.poisson(8)), (False, 0.3, rng.poisson(8))):
                rows += [(category, is_object, scale * value) for value in rng.normal(mean, 0.13, number).clip(0.03, 1)]
        images.append(image(rows, f"{at}.png"))
    samples, detections = map(list, zip(*images, strict=True))
    return Dataset("val", [f"class{at}" for at in range(len(scales))], samples), detections


def verdicts(dataset, detections):
    return Verdicts.of(dataset.samples, detections)


def bias_by_class(new, thresholds):
    kept = new.classes[new.scores >= thresholds[new.classes]]
    return np.bincount(kept, minlength=len(thresholds)) / np.bincount(new.object_classes) - 1


def test_the_counting_error_is_that_of_the_totals_and_leaves_out_boxes_in_crowds():
    first, first_boxes = image([(0, True, 0.9), (0, True, None), (1, True, None)])
    second, second_boxes = image([(0, True, 0.9), (1, False, 0.9), (0, False, 0.9)])
    second = replace(second, annotations=(*second.annotations, Annotation((35, 0, 99, 10), 0, crowd=True)))
    dataset, kept = Dataset("val", ["a", "b"], [first, second]), [first_boxes, second_boxes]
    figures = at_threshold(score(dataset, kept), dataset, kept, 0.5)
    assert (figures["count_bias"], figures["count_mae"]) == (3 / 4 - 1, (2 + 1) / 2)


def test_each_class_is_counted_without_bias_where_one_threshold_cannot_do_that():
    rng = np.random.default_rng(0)
    thresholds = choose_thresholds(verdicts(*drawn(rng, 60, (1, 0.5))), NO_IMAGES, 2)
    new = verdicts(*drawn(rng, 200, (1, 0.5)))
    assert np.abs(bias_by_class(new, thresholds.by_class)).max() < 0.08
    assert np.abs(bias_by_class(new, np.full(2, thresholds.common))).min() > 0.3


def test_a_class_that_no_image_shows_takes_the_common_threshold():
    thresholds = choose_thresholds(verdicts(*drawn(np.random.default_rng(0), 5)), NO_IMAGES, 2)
    assert thresholds.by_class[1] == thresholds.common


def test_objects_that_are_never_found_are_not_made_up_for_with_clutter():
    sample, detections = image([(0, True, 0.9), (0, True, None), (0, False, 0.1)] * 50)
    threshold = choose_thresholds(Verdicts.of([sample], [detections]), NO_IMAGES, 1).common
    assert len(detections.above(threshold)) == 50


def test_training_images_steady_the_threshold_although_the_network_is_surer_of_them():
    rng = np.random.default_rng(0)
    new = verdicts(*drawn(rng, 200, (0.7,)))
    alone, helped = [], []
    for _ in range(30):
        held_out, trained = verdicts(*drawn(rng, 4, (0.7,))), verdicts(*drawn(rng, 16, (1.0,)))
        alone += [*bias_by_class(new, choose_thresholds(held_out, NO_IMAGES, 1).by_class)]
        helped += [*bias_by_class(new, choose_thresholds(held_out, trained, 1).by_class)]
    assert abs(np.mean(helped)) < 0.03 and np.std(helped) < np.std(alone)


@pytest.mark.parametrize("images", [4, 30])
def test_the_intervals_hold_what_new_images_give(images):
    rng = np.random.default_rng(0)
    new_dataset, new_detections = drawn(rng, 300)
    new, true_ap = verdicts(new_dataset, new_detections), score(new_dataset, new_detections)["AP"]
    counts_inside, aps_inside = 0, 0
    for _ in range(20):
        dataset, detections = drawn(rng, images)
        tuned = tune_thresholds(dataset, detections, NO_IMAGES)
        low, high = tuned["cross_validated"]["interval"]
        counts_inside += low < bias_by_class(new, np.array([tuned["thresholds"]["class0"]]))[0] < high
        assert high - low < 3 / np.sqrt(images)
        low, high = ap_interval(dataset, detections, score(dataset, detections)["AP"])
        aps_inside += low < true_ap < high
    assert counts_inside >= 17 and aps_inside >= 17


def test_an_image_is_counted_at_a_threshold_that_it_did_not_choose():
    """A threshold of 0.3 counts all three rightly. The other two choose 0.5, which loses the faint image's objects."""
    clear, faint = [(0, True, 0.9)] * 5 + [(0, False, 0.1)] * 5, [(0, True, 0.4)] * 5
    samples, detections = zip(image(clear, "a"), image(clear, "b"), image(faint, "c"), strict=True)
    tuned = tune_thresholds(Dataset("val", ["a"], list(samples)), detections, NO_IMAGES)
    assert tuned["F1"] == 1 and tuned["cross_validated"]["count_bias"] == pytest.approx(-1 / 3)


def test_the_ap_of_a_subset_is_that_of_its_images_alone():
    rng = np.random.default_rng(0)
    dataset, detections = drawn(rng, 9, (1, 0.5))
    subsets = rng.random((3, 9)) < 0.6
    for subset, ap in zip(subsets, partial_aps(dataset.samples, detections, 2, subsets), strict=True):
        samples, own = zip(*((dataset.samples[at], detections[at]) for at in np.flatnonzero(subset)), strict=True)
        assert ap == pytest.approx(coco_ap(samples, own, dataset.classes)["AP"])
