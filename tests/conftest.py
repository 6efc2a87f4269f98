import os

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side

import gc
import json
import shutil

import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import builtin

from cst_d2.datasets.generated import write_shapes


def pytest_sessionfinish():
    gc.unfreeze()  # the commands freeze objects, which Triton's bindings would report as leaks at exit


@pytest.fixture
def use_datasets(monkeypatch):
    """Points Detectron2's usual names, which it binds on import, at another root; for child processes too."""

    def use(root):
        monkeypatch.setenv("DETECTRON2_DATASETS", str(root))
        DatasetCatalog.clear()
        MetadataCatalog.clear()
        builtin.register_all_coco(str(root))
        builtin.register_all_pascal_voc(str(root))
        return root

    return use


@pytest.fixture(scope="session")
def generated_root(tmp_path_factory):
    """Generated shapes in the layouts of COCO, with its 80 classes, and of VOC."""
    root = tmp_path_factory.mktemp("datasets")
    meta = builtin._get_builtin_metadata("coco")
    categories = [
        {"id": number, "name": meta["thing_classes"][index]}
        for number, index in meta["thing_dataset_id_to_contiguous_id"].items()
    ]
    (root / "coco" / "annotations").mkdir(parents=True)
    parts = [("train2017", "instances", 8), ("val2017", "instances", 5), ("unlabeled2017", "image_info", 4)]
    for seed, (split, kind, count) in enumerate(parts):
        coco = json.loads(write_shapes(root / "coco" / split, count, seed, size=64).read_text())
        for image in coco["images"]:
            image["file_name"] = image["file_name"].split("/")[1]
        text = json.dumps(coco | {"categories": categories})
        (root / "coco" / "annotations" / f"{kind}_{split}.json").write_text(text)
    (root / "coco" / "annotations" / "image_info_train2017_voc20.json").write_text(text.replace("0004", "0008"))

    for year in ("VOC2007", "VOC2012"):
        for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
            (root / year / folder).mkdir(parents=True)
        for split in ("trainval", "test"):
            (root / year / "ImageSets" / "Main" / f"{split}.txt").write_text("0001\n0002\n")
        for stem in ("0001", "0002"):
            shutil.copy(root / "coco" / "train2017" / f"{stem}.png", root / year / "JPEGImages" / f"{stem}.jpg")
            (root / year / "Annotations" / f"{stem}.xml").write_text(
                "<annotation><size><width>64</width><height>64</height></size><object><name>cat</name>"
                "<bndbox><xmin>9</xmin><ymin>11</ymin><xmax>40</xmax><ymax>50</ymax></bndbox></object></annotation>"
            )
    return root


@pytest.fixture
def shapes(generated_root, use_datasets):
    return use_datasets(generated_root)


@pytest.fixture
def first_candidates(monkeypatch):
    """Makes our sampler and Detectron2's draw alike: both take the first candidates."""

    def ascending(shape, **options):
        return (torch.arange(shape[-1], **options) / shape[-1]).expand(shape)

    monkeypatch.setattr("cst_d2.modeling.sampling.torch", _Torch(rand=ascending))
    monkeypatch.setattr("detectron2.modeling.sampling.torch", _Torch(randperm=torch.arange))


class _Torch:
    def __init__(self, **replaced):
        self.__dict__.update(replaced)

    def __getattr__(self, name):
        return getattr(torch, name)
