"""Runs an exported ONNX file as `predict` runs its checkpoint, tiles included, without PyTorch or Detectron2."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cst_d2.inference.inputs import ImageInput, as_pixels
from cst_d2.inference.thresholds import Thresholded
from cst_d2.structures.detections import Detections
from cst_d2.tiling.detecting import ByNetwork, DetectorInput, detect_images
from cst_d2.tiling.geometry import SMALLEST_TILE, Tiling
from cst_d2.utils.errors import UserError

# A constant in the graph: the height and width at which the network sees an image, or zeros for the test size.
# The runner makes it an input, because a window of a large image must be seen at the scale of its tile.
INPUT_SIZE = "input_size"
_NETWORK = "onnx"


class OnnxDetector(Thresholded):
    """The detector in a file of `cst-d2 export --format onnx`. Call it on an image.

    Args:
        file: The ONNX file.
        threshold: One score that a detection must reach. By default each class has its own, as in the run.
        tile: The side of a large image's tiles; 0 sees every image whole. By default the run's setting.
        providers: ONNX Runtime's execution providers, such as `["CUDAExecutionProvider"]`. By default the CPU's.

    Attributes:
        classes: The names that class numbers stand for.
        thresholds: (K,) the score that a detection of each class must reach.
    """

    def __init__(
        self,
        file: str | Path,
        threshold: float | None = None,
        tile: int | None = None,
        providers: Sequence[Any] = ("CPUExecutionProvider",),
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold must be between 0 and 1, not {threshold}.")
        if tile and tile < SMALLEST_TILE:
            raise UserError(f"A tile must be at least {SMALLEST_TILE} pixels, or 0 for none, not {tile}.")
        self._session = _open_session(Path(file).expanduser(), providers)
        metadata = self._session.get_modelmeta().custom_metadata_map
        if "tiles" not in metadata:
            raise UserError(f"{file} does not say how to tile large images. Write it again with `cst-d2 export`.")
        self.classes = json.loads(metadata["classes"])
        self.threshold = float(metadata["threshold"]) if threshold is None else threshold
        if threshold is None and "thresholds" in metadata:
            self.thresholds = np.array(json.loads(metadata["thresholds"]))
        self._tiling = Tiling(**json.loads(metadata["tiles"]))
        if tile is not None:
            self._tiling = replace(self._tiling, size=tile)

    def __call__(self, image: ImageInput) -> Detections:
        """Detects objects.

        Args:
            image: A file, a Pillow image or an (H, W, 3) array of 8-bit RGB.

        Returns:
            Arrays of `boxes` in the pixels of the upright image, `scores`, `classes` and any `masks`, best first.
        """
        (result,) = detect_images([as_pixels(image)], self._tiling, self._detect_inputs)
        detections = result[_NETWORK]
        return detections.above(self.thresholds[detections.classes])

    def _detect_inputs(self, inputs: list[DetectorInput]) -> list[ByNetwork]:
        return [{_NETWORK: self._run_graph(detector_input)} for detector_input in inputs]

    def _run_graph(self, detector_input: DetectorInput) -> Detections:
        pixels = np.ascontiguousarray(detector_input.pixels)
        (image_input,) = self._session.get_inputs()
        feed = {image_input.name: pixels[None] if image_input.name == "images" else pixels}
        if self._tiling.short_side:  # otherwise the graph does not resize
            feed[INPUT_SIZE] = np.array(detector_input.size, np.int64)
        names = [output.name for output in self._session.get_outputs()]
        outputs = dict(zip(names, self._session.run(names, feed), strict=True))
        masks = (255 * outputs["masks"]).round().astype(np.uint8) if "masks" in outputs else None
        return Detections(outputs["boxes"], outputs["scores"], outputs["classes"], masks)


def require_runtime(purpose: str) -> None:
    """Raises a `UserError` unless ONNX and ONNX Runtime are installed. Its message starts with `purpose`."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise UserError(
            f"{purpose} needs ONNX Runtime: pip install onnx onnxruntime. "
            "If it has no build for your Python, as for 3.15, use Python 3.14."
        )


def _open_session(file: Path, providers: Sequence[Any]) -> Any:
    """Returns an ONNX Runtime session in which `INPUT_SIZE` can be fed."""
    require_runtime("Running an ONNX file")
    import onnx
    import onnxruntime
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(file.read_bytes())
        onnx.checker.check_model(model)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise UserError(f"{file} cannot be read as an ONNX file: {error}") from error
    if any(constant.name == INPUT_SIZE for constant in model.graph.initializer):
        model.graph.input.append(onnx.helper.make_tensor_value_info(INPUT_SIZE, onnx.TensorProto.INT64, [2]))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only: it would warn that a constant has become an input
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=list(providers))
