from collections import Counter

import pytest
import torch
from helpers import instances, tiny_config
from PIL import Image

from cst_d2.data.build import build_micro_batches
from cst_d2.data.loader import Batch, load_steps
from cst_d2.data.splits import TrainingData
from cst_d2.structures.dataset import Annotation, Sample
from cst_d2.utils.errors import UserError


def landscapes(folder, count):
    """Flat images whose grey level is their number."""
    for number in range(count):
        Image.new("RGB", (96, 64), (number,) * 3).save(folder / f"{number}.png")
    return [Sample(str(folder / f"{n}.png"), 96, 64, (Annotation((1, 1, 30, 30), 0),)) for n in range(count)]


def steps(cfg, samples, start=0, rank=0, processes=1):
    passes = build_micro_batches(cfg, TrainingData(["a"], samples, samples), processes)
    return [list(step) for step in load_steps(cfg, passes, start, rank, processes)]


def weak_numbers(batches):
    return [int(image[0, 0, 0]) for batch in batches for image in batch.labeled[: len(batch.labeled) // 2]]


def pixels(batches):
    return torch.stack([image for batch in batches for image in batch.labeled + batch.weak + batch.strong])


def test_all_landscape_and_a_batch_beyond_the_labelled_set(tmp_path):
    loaded = steps(tiny_config("SOLVER.IMG_PER_BATCH_LABEL 9"), landscapes(tmp_path, 3))
    assert [Counter(weak_numbers(step)) for step in loaded] == [{0: 3, 1: 3, 2: 3}] * 4


def test_unlabelled_images_are_read_only_after_burn_in(tmp_path):
    assert [len(batch.weak) for (batch,) in steps(tiny_config(), landscapes(tmp_path, 3))] == [0, 0, 2, 2]


def test_the_papers_update_is_the_same_on_any_number_of_processes(tmp_path):
    cfg = tiny_config("SOLVER.IMG_PER_BATCH_LABEL 32 SOLVER.IMG_PER_BATCH_UNLABEL 32")
    samples = landscapes(tmp_path, 50)
    (alone,) = steps(cfg, samples, start=3)
    assert [(len(b.labeled), len(b.weak), b.labeled_share) for b in alone] == [(8, 4, 1 / 8)] * 8
    for processes in (3, 8):
        for rank in range(processes):
            assert torch.equal(pixels(steps(cfg, samples, 3, rank, processes)[0]), pixels(alone[rank::processes]))


def test_the_step_is_the_data_position_with_or_without_workers(tmp_path):
    samples = landscapes(tmp_path, 5)
    whole, rest = steps(tiny_config(), samples), steps(tiny_config("DATALOADER.NUM_WORKERS 1"), samples, start=2)
    assert all(torch.equal(pixels(a), pixels(b)) for a, b in zip(whole[2:], rest, strict=True))
    assert weak_numbers(whole[0] + whole[1]) != weak_numbers(whole[2] + whole[3])


def test_zoomed_and_mixed_batches_carry_what_their_pseudo_labels_need(tmp_path):
    samples = landscapes(tmp_path, 3)
    ((plain,),) = steps(tiny_config(), samples, start=3)
    assert type(plain) is Batch and not plain.has_pasted_objects

    ((batch,),) = steps(tiny_config("INPUT.ZOOM (0.5,0.5) INPUT.PASTED_OBJECTS 1"), samples, start=3)
    batch = batch.to(torch.device("cpu"))
    whole_image = instances([[0, 0, 96, 64]], [0], gt_weights=[0.5])
    assert batch.has_pasted_objects and batch.weak[0].shape == (3, 64, 96) and batch.strong[0].shape == (3, 32, 48)
    for labels in batch.strong_labels([whole_image] * 2, loose=True):
        assert labels.gt_boxes.tensor[0].tolist() == [0, 0, 48, 32]
        assert (labels.gt_weights.tolist(), labels.gt_loose.tolist()) == ([0.5, 1], [True, False])


def test_an_image_that_breaks_is_named_and_skipped(tmp_path, caplog):
    samples = landscapes(tmp_path, 2)
    (tmp_path / "0.png").write_bytes(b"broken")
    assert {number for step in steps(tiny_config(), samples) for number in weak_numbers(step)} == {1}
    assert "0.png" in caplog.text
    (tmp_path / "1.png").unlink()
    with pytest.raises(UserError, match="No training image can be read"):
        steps(tiny_config(), samples)


def test_more_processes_than_images_in_a_batch_are_refused(tmp_path):
    with pytest.raises(UserError, match="3 processes cannot share a batch of 2"):
        steps(tiny_config(), landscapes(tmp_path, 5), processes=3)
