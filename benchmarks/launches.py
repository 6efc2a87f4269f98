#!/usr/bin/env python
"""The launches and waits of a self-training step, counted on a fake GPU (see fake_cuda/counting.py).

For the paper's detector it counts one update of one micro-batch, from the copy of the images to the device to the
teachers' EMA. With --default-detector it gives the mean of --steps whole steps on generated images: the encoding of new
views, the teachers' votes, the mosaics, and the update of the students and the control. These are counts, not times.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fake_cuda

_MARGIN_PERIOD = 40  # the default detector fits the margins of its votes once in so many steps
_SMALL_RUN = {  # the sizes of images change no count, and small ones are quick
    "MODEL.DEVICE": "cuda",
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.DETAIL_WEIGHTS": "",
    "INPUT.CACHE.VIEW_SIZE": 64,
    "INPUT.CACHE.FIRST_VIEWS": 2,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "TEST.DETECTIONS_PER_IMAGE": 5,
    "DATALOADER.NUM_WORKERS": 0,
    "SEMISUPNET.BURN_UP_STEP": 0,
    "SEMISUPNET.CORNERS.MODEL": "",
    "SOLVER.BASE_LR": 1e-6,
}


def count_paper_step(workload: Any) -> dict[str, dict[str, float]]:
    """Returns the `launches` and `waits` of one update on a `Workload`, each by the function that causes them."""
    from fake_cuda.counting import counted

    from cst_d2.doctor.workload import PSEUDO_BOXES, build_trainer

    batch, trainer = workload.draw(), build_trainer(workload, pairs=2)
    with counted() as counts:
        trainer.run_step([batch])
    assert trainer.losses.means()["pseudo/per_image"] >= PSEUDO_BOXES - 1 and not trainer.student_optimizer.skipped
    return vars(counts)


def count_default_step(steps: int, labeled_images: int, overrides: Sequence[Any] = ()) -> dict[str, dict[str, float]]:
    """Returns the `launches` and `waits` of the default detector's mean step, each by the function that causes them.

    The first step, which fills the caches, is left out.
    """
    from fake_cuda.counting import counted

    with tempfile.TemporaryDirectory() as folder:
        trainer = _default_trainer(Path(folder), labeled_images, overrides)
        micro_batches = iter(trainer.build_train_loader(trainer.cfg))

        def step() -> None:
            for hook in trainer.recipe.hooks:
                hook.before_step()
            trainer.run_step(next(micro_batches))
            for hook in trainer.recipe.hooks:
                hook.after_step()

        step()
        with counted() as counts:
            for _ in range(steps):
                step()
        micro_batches.close()
    assert trainer.losses.means()["boxes_per_image/unlabeled"] > 0 and not trainer.student_optimizer.skipped
    return {name: {where: n / steps for where, n in by_caller.items()} for name, by_caller in vars(counts).items()}


def _default_trainer(folder: Path, labeled_images: int, overrides: Sequence[Any]) -> Any:
    """Returns a `Trainer` of the default detector, whose random teachers are confident enough to give pseudo-labels."""
    from cst_d2.config.files import load_config
    from cst_d2.data.catalog import load_dataset
    from cst_d2.data.splits import TrainingData
    from cst_d2.datasets.generated import write_shapes
    from cst_d2.engine.trainer import Trainer
    from cst_d2.utils.dotted import as_pairs
    from cst_d2.utils.resources import CONFIGS

    shapes = load_dataset(str(write_shapes(folder / "shapes", labeled_images, 0, size=64)))
    settings = _SMALL_RUN | {"MODEL.ROI_HEADS.NUM_CLASSES": len(shapes.classes), "OUTPUT_DIR": str(folder / "run")}
    cfg = load_config(CONFIGS / "custom" / "vit_small.yaml", [*as_pairs(settings), *overrides])
    trainer = Trainer(cfg, TrainingData(list(shapes.classes), list(shapes.samples), list(shapes.samples)))
    trainer.resume_or_load(resume=False)
    for network in [*trainer.model.students, *trainer.model.teachers]:
        network.class_logits.bias.detach().fill_(2)
    return trainer


def main() -> None:
    fake_cuda.install()
    from step import workload_of, workload_parser

    parser = workload_parser(__doc__)
    parser.set_defaults(size=(800, 1333), batch=4)
    parser.add_argument("--default-detector", action="store_true", help="takes no --size, --batch or --config")
    parser.add_argument("--steps", type=int, default=_MARGIN_PERIOD, help="of the default detector")
    parser.add_argument("--labeled", type=int, default=60, help="the default detector's labelled images")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.default_detector:
        counts = count_default_step(args.steps, args.labeled, args.overrides)
    else:
        counts = count_paper_step(workload_of(args))
    if args.json:
        print(json.dumps(counts))
        return
    for name, by_caller in counts.items():
        print(f"{sum(by_caller.values()):6,g} {name}")
        for where, count in Counter(by_caller).most_common():
            print(f"{count:10,g}  {where}")


if __name__ == "__main__":
    main()
