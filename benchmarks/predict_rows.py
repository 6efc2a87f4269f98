"""The rows of `commands.py` for predicting. All but `predict-one` leave out the start-up, which that row shows.

As a script, with a run and a folder of photos, it alternates the loops in one process and compares their CPU time.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rows import Inputs, Job, Row, call, command

Loop = Callable[[Path], object]  # over a folder of images


def _with_amp(run: Path, amp: bool, copy: Path) -> Path:
    from cst_d2.config.files import dump_config, load_config

    for file in run.iterdir():
        if file.name != "config.yaml":
            (copy / file.name).symlink_to(file)
    (copy / "config.yaml").write_text(dump_config(load_config(run / "config.yaml", ["TEST.AMP", amp])))
    return copy


def _ours(run: Path, scratch: Path, network: str = "teacher1", amp: bool = True) -> Loop:
    from cst_d2.inference.run import load_run
    from cst_d2.outputs.predict import predict_files

    detector = load_run(_with_amp(run, amp, Path(tempfile.mkdtemp(dir=scratch))), network, device="cpu", tile=0)
    return lambda folder: predict_files(detector, [folder], Path(tempfile.mkdtemp(dir=scratch)), pictures=False)


def _plain(run: Path, scratch: Path) -> Loop:
    """Pillow decodes and Detectron2 resizes; the model runs eagerly in fp32, and nothing is written."""
    import numpy as np
    import torch
    from detectron2.data.transforms import ResizeShortestEdge
    from detectron2.modeling import detector_postprocess
    from PIL import Image

    from cst_d2.inference.run import TrainedRun
    from cst_d2.modeling.build import build_detector

    trained = TrainedRun(run, device="cpu")
    cfg, model = trained.cfg, build_detector(trained.cfg, fast=False).eval()
    model.load_state_dict(trained.teachers[0].state_dict())
    resizing = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    @torch.no_grad()
    def loop(folder: Path) -> None:
        for file in sorted(folder.iterdir()):
            pixels = np.asarray(Image.open(file).convert("RGB"))
            image = torch.tensor(resizing.get_transform(pixels).apply_image(pixels)).permute(2, 0, 1)
            detector_postprocess(model.detect(model.features(model.stem([image])))[0], *pixels.shape[:2])

    return loop


_LOOPS: dict[str, Callable[[Path, Path], Loop]] = {
    "plain": _plain,
    "fp32": partial(_ours, amp=False),
    "amp": _ours,
    "fused": partial(_ours, network="fused"),
}


def timed(name: str, run: str, folder: str) -> None:
    loop = _LOOPS[name](Path(run), Path(folder).parent)
    start = time.perf_counter()
    loop(Path(folder))
    print("seconds:", time.perf_counter() - start)


def _pair(ours: str, peer: str, inputs: Inputs) -> tuple[Job, Job]:
    folder = inputs.images(8)
    return call(timed, ours, inputs.run, folder), call(timed, peer, inputs.run, folder)


def _one(inputs: Inputs) -> tuple[Job, Job]:
    ours = command("predict", inputs.run, inputs.photos[0], "--tile", 0, "--out", inputs.scratch / "out")
    return ours, [sys.executable, "-c", "import detectron2.modeling, timm"]


def _video(inputs: Inputs) -> tuple[Job, None]:
    from PIL import Image

    from cst_d2.outputs.video import writing_video

    with writing_video(clip := inputs.scratch / "clip.mp4", 25) as write:
        for number in range(5 * inputs.scale):
            write(Image.open(inputs.photos[number // 10]).convert("RGB").resize((1280, 720)), number / 25)
    return command("predict", inputs.run, clip, "--tile", 0, "--out", inputs.scratch / "out"), None


_PLAIN = "Decoding and the eager fp32 model"
ROWS = [
    Row("predict", partial(_pair, "amp", "plain"), _PLAIN, 0.4, size="8 images, with bf16 if there is any"),
    Row("predict-fp32", partial(_pair, "fp32", "plain"), _PLAIN, 0.7, size="8 images"),
    Row("predict-fused", partial(_pair, "fused", "amp"), "One teacher", 1.25, size="8 images"),
    Row("predict-one", _one, "Importing Detectron2 and timm", grows=False),
    Row("predict-video", _video, size="5 frames of 1280×720"),
]


def alternate(run: Path, photos: Path, names: list[str], turns: int = 3, count: int = 8) -> None:
    files, seconds = sorted(photos.rglob("*.jpg"))[::7], dict.fromkeys(names, 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        loops = {name: _LOOPS[name](run, Path(scratch)) for name in names}
        for turn in range(turns + 1):  # the first one warms up
            inputs = Inputs(run, files[turn * count :], Path(tempfile.mkdtemp(dir=scratch)), 1)
            folder = inputs.images(count if turn else 1)
            for name, loop in loops.items():
                start = time.process_time()
                loop(folder)
                seconds[name] += (time.process_time() - start) * bool(turn)
    for name, total in seconds.items():
        print(f"{name}: {total / turns / count:.3f} s an image, {total / seconds[names[0]]:.2f} times {names[0]}")


if __name__ == "__main__":
    alternate(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:] or list(_LOOPS))
