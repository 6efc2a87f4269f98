"""The counting error, and AP along a run's ancestors."""

import json
import re
import shutil

import pytest
from helpers import detections, sample, tiny_config
from pictures import labeled, photos, start

from cst_d2.config.files import dump_config
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.results import save_results
from cst_d2.evaluation.scores import score
from cst_d2.report import write_report
from cst_d2.report.ancestors import describe_ancestry
from cst_d2.report.evidence import mistakes_of, save_evidence
from cst_d2.report.record import Record
from cst_d2.runs.folder import RunFolder
from cst_d2.structures.dataset import Annotation, Dataset, Sample


def evaluation_of(dataset, found):
    return Evaluation(
        dataset,
        {"teacher1": found},
        {"teacher1": score(dataset, found) | {"threshold": 0.5, "cross_validated": {"interval": None}}},
    )


def test_counting_error_worked_by_hand():
    box = [0, 0, 10, 10]
    crowd = Sample("image.png", 100, 100, (Annotation((0, 0, 99, 99), 0, crowd=True),))
    samples = [sample([*box, 0], [*box, 0], [*box, 1]), sample([*box, 0]), sample(), crowd]
    found = [
        detections([*box, 0.9, 0], [*box, 0.4, 0], [*box, 0.9, 1], [50, 50, 60, 60, 0.5, 1]),
        detections([*box, 0.9, 0], [50, 50, 60, 60, 0.6, 0], [70, 70, 80, 80, 0.6, 0]),
        detections(),
        detections([*box, 0.9, 0]),
    ]
    assert mistakes_of("teacher1", evaluation_of(Dataset("val", ["cat", "dog"], samples), found))["counts"] == [
        {"labeled": 3, "counted": 4, "MAE": 3 / 4, "exact": 2 / 4},
        {"labeled": 1, "counted": 2, "MAE": 1 / 4, "exact": 3 / 4},
        {"labeled": 4, "counted": 6, "MAE": 2 / 4, "exact": 3 / 4},
    ]


def finished(out, init, labels, val, finds):
    """A run whose detector finds the cats in the images numbered `finds`, and nothing else."""
    chosen, folder, cfg = start(out, init, labeled=labels, val=val), RunFolder(out), tiny_config()
    folder.config.write_text(dump_config(cfg))
    folder.split.write_text(json.dumps({"labeled": [s.file for s in chosen.labeled.samples], "unlabeled_images": 0}))
    cat = [10, 20, 40, 30, 0.9, chosen.val.classes.index("cat")]
    found = [detections(*[cat] * (int(each.file[-8:-4]) in finds)) for each in chosen.val.samples]
    save_results(folder, [evaluation := evaluation_of(chosen.val, found)], 4, "teacher1")
    save_evidence(folder, cfg, None, evaluation, None, [], chosen.val.classes)
    return out


def test_ancestors_are_compared_on_the_same_images_and_classes_though_they_are_gone(tmp_path):
    def data(name, numbers, classes=("cat",)):
        return labeled(tmp_path / name, photos(numbers), lambda _: classes)

    first = finished(tmp_path / "<first>", None, data("a", range(2)), data("v", range(20, 22)), {20})
    second = finished(tmp_path / "second", first, data("b", range(4)), data("w", range(20, 24)), {22})
    shutil.rmtree(first)
    both = ("dog", "cat")
    third = finished(tmp_path / "third", second, data("c", range(8), both), data("x", range(20, 24), both), {20, 21})
    other = finished(tmp_path / "other", second, data("d", range(9)), data("y", range(21, 25)), {21})
    shutil.rmtree(second)

    runs = describe_ancestry(Record(third, "third"))["runs"]
    assert [(each["labeled"], each["boxes"], each["images"]) for each in runs] == [(2, 2, 2), (4, 4, 4), (8, 16, 4)]
    # AP is the share of the 101 recall levels that are reached.
    assert [each["shared"] for each in runs] == pytest.approx([5100 / 101, 0, 100])
    assert [each["AP"] for each in runs] == pytest.approx([5100 / 101, 2600 / 101, 5100 / 101 / 2])
    page = write_report([third]).read_text()
    assert "validation images of <bdi>&lt;first&gt;</bdi>" in page
    row = r">cat</th>\s*<td>0.50</td>\s*<td>4</td><td>2</td>\s*<td>-50.0%</td>\s*<td>1.00</td><td>0.50</td><td>50%"
    assert re.search(row, page)
    assert "cannot be compared" in write_report([other]).read_text()


@pytest.mark.parametrize(("model", "has_usual_length"), [("frozen_vit", True), ("faster_rcnn", False)])
def test_a_preset_that_shortens_its_own_runs_has_no_usual_length(model, has_usual_length, tmp_path):
    data, val = labeled(tmp_path / "a", photos(range(2))), labeled(tmp_path / "v", photos(range(20, 22)))
    start(tmp_path / "run", labeled=data, val=val, model=model, preset="small")
    assert ("usual_steps" in json.loads((tmp_path / "run/data/request.json").read_text())) == has_usual_length
