"""Both teachers and their fusion in one ONNX file, also for batches."""

import numpy as np
import onnx
import pytest
import torch
from helpers import DETECTORS, random_image
from untrained_runs import PIXELS, onnx_session, write_run

from cst_d2.ensemble.fusion import fuse
from cst_d2.export import onnx_fusion
from cst_d2.export.onnx_tracing import trace
from cst_d2.export.run import export_run
from cst_d2.inference.run import TrainedRun
from cst_d2.modeling.meta_arch import light_gfl
from cst_d2.structures.detections import Detections

FIELDS = ["boxes", "scores", "classes", "masks"]
INPUTS = [f"{field}{member}" for member in (1, 2) for field in FIELDS]


class Fusion(torch.nn.Module):
    def forward(self, *fields):
        return tuple(onnx_fusion.fuse([fields[:4], fields[4:]], 30, None))


@pytest.fixture(scope="module")
def fusion_session():
    """Traced on two boxes that do not overlap, so a loop that the trace had unrolled would fuse nothing."""
    fields = [torch.ones(1), torch.zeros(1, dtype=torch.int64), torch.zeros(1, 2, 2)]
    example = [tensor.clone() for x in (0.0, 5.0) for tensor in (torch.tensor([[x, 0, x + 1, 1]]), *fields)]
    axes = {name: [f"{name}_count"] for name in INPUTS + FIELDS}
    model = trace(Fusion(), dict(zip(INPUTS, example, strict=True)), FIELDS, axes)
    onnx_fusion.insert_loop(model, 0.55)
    return onnx_session(model.SerializeToString())


@pytest.mark.parametrize("seed", range(20))
def test_the_graphs_fusion_is_that_of_ensemble_boxes_also_in_long_chains(seed, fusion_session):
    rng, members = np.random.default_rng(seed), []
    for count in rng.integers(0, 60, 2) * (seed > 0):
        corners = rng.uniform(0, 12, (count, 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 20, (count, 2))]).astype(np.float32)
        masks = rng.integers(0, 256, (count, 2, 2)).astype(np.float32)
        members.append(Detections(boxes, rng.random(count, np.float32), rng.integers(0, 2, count), masks))
    wanted = fuse(members, iou=0.55)[:30]
    arrays = [getattr(member, field) for member in members for field in FIELDS]
    outputs = fusion_session.run(None, dict(zip(INPUTS, arrays, strict=True)))
    for field, output in zip(FIELDS, outputs, strict=True):
        np.testing.assert_allclose(output, getattr(wanted, field), atol=1e-4)


def in_onnxruntime(file):
    session = onnx_session(file)
    return lambda images: session.run(None, {"images": images})


def in_openvino(file):
    model = pytest.importorskip("openvino").compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda images: model(images).to_tuple()


@pytest.fixture(scope="module", params=["False", "True TEST.FUSION_IOU 0.6"], ids=["weighted", "in pairs"])
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fused")
    settings = f"MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.001 MODEL.FUSE_IN_PAIRS {request.param}"
    write_run(folder / "run", f"{DETECTORS['frozen_vit']} {settings}")
    run = TrainedRun(folder / "run", "fused", 0)
    run.teachers[1].set_frozen_tensors(run.teachers[0].frozen_tensors())
    with pytest.MonkeyPatch.context() as patch:  # so that some boxes are refined, and some are not
        patch.setattr(light_gfl.LightGFL, "refined_score", float(run.detect(PIXELS).scores[:10].mean()))
        yield run, export_run(run, "onnx", folder / "model.onnx", batch=True)[0]


@pytest.mark.parametrize("runtime", [in_onnxruntime, in_openvino])
def test_a_batch_gives_the_runs_fused_detections(exported, runtime, capfd):
    run, file = exported
    infer, wide = runtime(file), random_image(50, 90).permute(1, 2, 0).numpy()
    for images in (np.stack([PIXELS, PIXELS[::-1], PIXELS[:, ::-1]]), wide[None].copy()):
        boxes, scores, classes, indices = infer(images)
        for index, wanted in enumerate(run.detect_batch(images)):
            own = indices == index
            np.testing.assert_allclose(scores[own], wanted.scores, atol=5e-5, rtol=0)
            apart = np.abs(wanted.boxes[:, None] - boxes[own]).max(axis=2) + (wanted.classes[:, None] != classes[own])
            assert apart.min(axis=1).max() < 0.01  # equal scores may come in either order
    assert capfd.readouterr() == ("", "")


def test_the_file_is_standard_and_holds_a_shared_encoder_once(exported):
    onnx.checker.check_model(model := onnx.load(exported[1]), full_check=True)
    assert sum(node.op_type == "MaxPool" for node in model.graph.node) == 1
