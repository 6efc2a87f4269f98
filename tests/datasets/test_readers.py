import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, needs_shared, run_python
from label_files import BOX, ROW, boxes, coco, files, labelme, picture, said, text, voc, yolo
from PIL import Image
from pycocotools import mask as rle

from cst_d2.datasets.reading import list_splits, read_labels, read_unlabeled
from cst_d2.datasets.snapshot import write_coco
from cst_d2.media.images import read_image
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.utils.errors import UserError


def encoded_mask():
    mask = np.zeros((50, 100), np.uint8, order="F")
    mask[20:30, 10:40] = 1
    return {"size": [50, 100], "counts": rle.encode(mask)["counts"].decode()}


@pytest.mark.parametrize("seed", range(8))
def test_the_same_boxes_load_identically_from_all_four_formats(tmp_path, seed):
    """With spaces and non-Latin letters throughout, and in odd seeds a BOM and CRLF."""
    rng, root = np.random.default_rng(seed), tmp_path / "mes données"
    classes = sorted(["no", "007", "red cell", "Яйцо", "细胞"])
    samples, annotations = [], []
    for number in range(5):
        width, height = rng.integers(20, 900, 2).tolist()
        file = picture(root / "images" / f"{number} ภาพ.v1.JPG", (width, height))
        labels = []
        for category in rng.permutation(5)[: 5 - number if number < 4 else 0].tolist():
            (x1, x2), (y1, y2) = (
                np.sort(rng.choice(side * 4 + 1, 2, replace=False) / 4).tolist() for side in (width, height)
            )
            labels.append(Annotation((x1, y1, x2, y2), category))
            annotations.append({"image_id": number, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1]})
        samples.append(Sample(str(file), width, height, tuple(labels)))
        rows = []
        for each in labels:
            first, second = np.reshape(each.box, (2, 2)) / (width, height)
            rows.append(" ".join([str(each.category), *(f"{v:.6f}" for v in (*(first + second) / 2, *second - first))]))
        text(root / "labels" / f"{file.stem}.txt", "\n".join(rows))
        voc(root / "xml" / f"{file.stem}.xml", [(classes[each.category], each.box) for each in labels])
        shapes = [(classes[each.category], "rectangle", [each.box[:2], each.box[2:]]) for each in labels]
        labelme(root / "labelme" / f"{file.stem}.json", *shapes, image=f"..\\images\\{file.name}")
    categories = [{"id": number, "name": name} for number, name in enumerate(classes)]
    coco(root / "coco.json", [Path(sample.file).name for sample in samples], annotations, categories, (0, 0))
    text(root / "data.yaml", f"train: images\nnames: [{', '.join(classes)}]\n")
    for file in root.rglob("*.*") if seed % 2 else ():
        if file.suffix != ".JPG":
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("coco.json", "data.yaml", "xml", "labelme"):
        dataset = read_labels(root / name)
        assert (dataset.classes, dataset.samples, dataset.problems) == (classes, samples, []), name


@needs_shared
def test_cvats_export_has_the_boxes_of_the_voc_folders():
    def by_image(*datasets):
        return {
            s.file: sorted((d.classes[a.category], a.box) for a in s.annotations) for d in datasets for s in d.samples
        }

    exported = read_labels(SHARED / "exports/cvat_coco_voc100.json", images=SHARED)
    assert by_image(exported) == by_image(read_labels(SHARED / "VOC2007"), read_labels(SHARED / "VOC2012"))


def test_cvats_masks_are_objects_and_cocos_crowds_stay_crowds(tmp_path):
    picture(tmp_path / "a.jpg")
    crowd = {"iscrowd": 1, "segmentation": encoded_mask()}
    for annotations in ([crowd], [{"bbox": [1, 1, 5, 5]}, crowd | {"attributes": {"occluded": False}}]):
        dataset = read_labels(coco(tmp_path / "cvat.json", annotations=annotations))
        assert len(dataset.samples[0].objects) == len(annotations)
        assert "iscrowd" in said(dataset)
    dataset = read_labels(coco(tmp_path / "coco.json", annotations=[{"bbox": [1, 1, 5, 5]}, crowd]))
    assert ([each.crowd for each in dataset.samples[0].annotations], dataset.problems) == ([False, True], [])


@pytest.mark.parametrize(
    "mask",
    [
        [[10, 20, 20, 20, 20, 25], [30, 25, 40, 30, 35, 30]],
        encoded_mask(),
        {"size": [50, 100], "counts": [520, *[10, 40] * 29, 10, 3020]},
    ],
)
def test_a_missing_box_comes_from_the_mask(tmp_path, mask):
    picture(tmp_path / "a.jpg")
    assert boxes(read_labels(coco(tmp_path / "a.json", annotations=[{"bbox": [], "segmentation": mask}]))) == [BOX]


def test_cvats_turned_box_is_enclosed(tmp_path):
    picture(tmp_path / "a.jpg")
    path = coco(tmp_path / "a.json", annotations=[{"attributes": {"rotation": 90.0}}])
    assert boxes(read_labels(path)) == [pytest.approx((20, 10, 30, 40))]


def test_roboflows_parent_class_goes_and_repeated_names_merge(tmp_path):
    picture(tmp_path / "train/a.jpg")
    categories = [{"id": 0, "name": "cat", "supercategory": "none"}]
    categories += [{"id": n, "name": name, "supercategory": "cat"} for n, name in enumerate(["ant", "cat", "ant"], 1)]
    coco(
        tmp_path / "train/_annotations.coco.json",
        annotations=[{"category_id": n} for n in (1, 2, 3)],
        categories=categories,
    )
    dataset = read_labels(tmp_path / "train")
    assert (dataset.classes, [each.category for each in dataset.samples[0].annotations]) == (["ant", "cat"], [0, 1, 0])


def test_roboflows_voc_counts_from_one(tmp_path):
    picture(tmp_path / "a.jpg")
    voc(tmp_path / "a.xml", [("cat", (11, 21, 41, 31))], "<source><database>roboflow.com</database></source>")
    assert boxes(read_labels(tmp_path)) == [BOX]


def test_voc_as_tools_write_it(tmp_path):
    for name in ("a.png", "old.jpg", "unseen.jpg"):
        picture(tmp_path / "JPEGImages" / name)
    head = "<filename>old.jpg</filename><size><width>0</width><height>0</height></size>"
    voc(tmp_path / "Annotations/a.xml", [(" cat ", (10.5, 20.25, 40.0, 30))], head)
    voc(tmp_path / "Annotations/b.xml", head=head)
    dataset = read_labels(tmp_path)
    assert files(dataset, tmp_path / "JPEGImages") == ["a.png", "old.jpg"]
    assert (boxes(dataset), dataset.classes, dataset.samples[0].width) == ([(10.5, 20.25, 40, 30), BOX], ["cat"], 100)
    assert "without a label file" in said(dataset)


def test_voc_splits_share_their_classes(tmp_path):
    for stem, name in (("a 1", "cat"), ("b", "ant")):
        picture(tmp_path / f"JPEGImages/{stem}.jpg")
        voc(tmp_path / f"Annotations/{stem}.xml", [(name, BOX)])
    for name, content in {"train": "a 1\r\ngone\r\n", "my_val": "b", "cat_train": "a 1  1\nb -1\n"}.items():
        text(tmp_path / f"ImageSets/Main/{name}.txt", content)
    assert list_splits(tmp_path) == ["my_val", "train"]
    dataset = read_labels(tmp_path, split="train")
    assert (dataset.classes, files(dataset, tmp_path)) == (["ant", "cat"], ["JPEGImages/a 1.jpg"])
    assert "train.txt: gone has no XML file" in said(dataset)


@pytest.mark.parametrize(
    "shapes",
    [
        [("rectangle", [[40, 30], [10, 20]])],
        [("rectangle", [[10, 30], [40, 20]])],
        [("rectangle", [[10, 20], [40, 20], [40, 30], [10, 30]])],
        [("polygon", [[10, 25], [20, 20], [40, 30]]), ("point", [[5, 5]])],
        [("polygon", [[10, 25], [12, 20], [15, 22]], 1), ("circle", [[37, 27], [37, 30]], 1)],
    ],
)
def test_labelme_shapes_give_the_same_box(tmp_path, shapes):
    picture(tmp_path / "a.jpg")
    labelme(tmp_path / "a.json", *(("cat", *shape) for shape in shapes))
    assert boxes(read_labels(tmp_path)) == [BOX]


@pytest.mark.parametrize(
    "rows",
    [f"{ROW} 0.93", f"\ufeff{ROW}\r\n\r\n", "0.0\t0.25  0.5 3e-1 .2", "0 .1 .4 .4 .4 .2 .6", "0 .1 .4 .4 .4 .2 .6 0.9"],
)
@pytest.mark.parametrize("names", ["[cat]", "{0: cat}"])
def test_yolo_rows(tmp_path, rows, names):
    dataset = read_labels(yolo(tmp_path, rows, f"train: images/train\nnames: {names}"))
    assert (boxes(dataset), dataset.classes, dataset.problems) == ([BOX], ["cat"], [])


def test_empty_missing_and_orphaned_label_files(tmp_path):
    path = yolo(tmp_path, "")
    picture(tmp_path / "images/train/b.jpg")
    text(tmp_path / "labels/train/c.txt", ROW)
    text(tmp_path / "labels/train/classes.txt", "cat")
    dataset = read_labels(path)
    assert (len(dataset.samples), boxes(dataset), len(dataset.problems)) == (2, [], 2)
    assert "without a label file: 1" in said(dataset)
    assert "c.txt: the image c was not found" in said(dataset)


def test_a_trackers_rows_are_boxes_and_a_triangle_is_an_outline(tmp_path):
    assert boxes(read_labels(yolo(tmp_path, f"{ROW} 0.9 1\n{ROW} 0.8 27"))) == [BOX, BOX]
    assert boxes(read_labels(yolo(tmp_path, f"{ROW} 0.9 1\n{ROW} 0.8 1"))) == [BOX, BOX]
    assert boxes(read_labels(yolo(tmp_path, "0 0.1 0.4 0.4 0.4 0.2 0.6 0.9 7"))) == [BOX]
    assert boxes(read_labels(yolo(tmp_path, "0 0.1 0.4 0.4 0.4 0.2 1"))) == [(10, 20, 40, 50)]
    triangles = "0 0.1 0.4 0.4 0.4 0.2 0.6\n0 0.1 0.4 0.4 0.4 0.2 1"
    assert boxes(read_labels(yolo(tmp_path, triangles))) == [BOX, (10, 20, 40, 50)]


def test_class_names_stay_text_and_keypoints_are_no_outline(tmp_path):
    settings = "train: images/train\nkpt_shape: [2, 2]\nnames: [no, 010, 1.10, null, 1:30]"
    dataset = read_labels(yolo(tmp_path, f"{ROW} .9 .9 .1 .1", settings))
    assert (dataset.classes, boxes(dataset)) == (["no", "010", "1.10", "null", "1:30"], [BOX])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("upright", [False, True])
def test_boxes_land_on_the_objects_whichever_size_is_stated(tmp_path, orientation, upright):
    image, exif = Image.new("L", (100, 50)), Image.Exif()
    image.paste(255, BOX)
    exif[0x0112] = orientation
    image.save(file := tmp_path / "a.jpg", exif=exif, quality=100)
    x1, y1, x2, y2 = seen = Image.fromarray(read_image(file)[..., 0] > 128).getbbox()
    stated = {"annotations": [{"bbox": [x1, y1, x2 - x1, y2 - y1]}], "size": (50, 100)} if upright else {}
    assert read_labels(coco(tmp_path / "a.json", **stated)).samples == [
        Sample(str(file), 50, 100, (Annotation(seen, 0),))
    ]


@pytest.mark.parametrize(("size", "box"), [((200, 100), (5, 10, 20, 15)), ((64, 64), BOX)])
def test_a_wrong_stated_size_is_reported(tmp_path, size, box):
    picture(tmp_path / "a.jpg")
    dataset = read_labels(coco(tmp_path / "a.json", size=size))
    assert boxes(dataset) == [box]
    assert "but is 100 × 50" in said(dataset)


def test_broken_images_are_named_and_left_out(tmp_path):
    picture(tmp_path / "a.jpg")
    cut = picture(tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:1500])
    text(tmp_path / "empty.png", "")
    path = coco(tmp_path / "a.json", ["a.jpg", "cut.jpg", "empty.png"])
    for dataset in (read_labels(path), read_unlabeled(tmp_path), read_unlabeled(path)):
        assert files(dataset, tmp_path) == ["a.jpg"]
        assert [Path(problem.file).name for problem in dataset.problems] == ["cut.jpg", "empty.png"]
    assert files(read_labels(path, decode=False), tmp_path) == ["a.jpg", "cut.jpg"]
    with pytest.raises(UserError, match=r"can be used.*cut\.jpg"):
        read_labels(coco(path, ["cut.jpg"]))


def test_bad_boxes_are_clipped_or_left_out_and_each_is_named(tmp_path):
    picture(tmp_path / "a.jpg")
    bad = [[-10, 40, 30, 30], [5, 5, 0, 9], [-5, 5, -3, 9], [200, 5, 9, 9], [float("nan"), 1, 2, 3], [1, 1, 1e999, 1]]
    path = coco(tmp_path / "a.json", annotations=[*({"bbox": box} for box in bad), {"category_id": 7}, {"image_id": 7}])
    dataset = read_labels(path)
    assert boxes(dataset) == [(0, 40, 20, 50)]
    assert all(f"a.json: annotation {number} " in said(dataset) for number in range(8))
    dataset = read_labels(yolo(tmp_path / "yolo", f"{ROW}\n1 .5 .5 .1 .1\n-1 .5 .5 .1 .1\n0 nan .5 .1 .1\n0 50 20 8 8"))
    assert boxes(dataset) == [BOX]
    assert all(f"a.txt: line {number} " in said(dataset) for number in range(2, 6))


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda root: text(root / "a.json", '{"images": ['), r"a\.json cannot be read: .* line 1"),
        (lambda root: text(root / "a.json", "[" * 100_000), r"a\.json cannot be read"),
        (lambda root: text(root / "a.json", "[]"), r"a\.json is not a COCO"),
        (lambda root: text(root / "a.json", '{"images": [{"id": 1}]}'), "entry 1 of the images.*file_name"),
        (lambda root: coco(root / "a.json", annotations=[{"bbox": [1, 2, 3]}]), r"a\.json, annotation 0.*bbox"),
        (
            lambda root: coco(
                root / "a.json", annotations=[{"bbox": [], "segmentation": {"size": [0, 0], "counts": "1"}}]
            ),
            "annotation 0.*mask",
        ),
        (lambda root: coco(root / "a.json", ["x" * 999 + "/\0/a.jpg"]), "--images"),
        (lambda root: yolo(root, "\ncat .5 .5 .1 .1"), r"a\.txt, line 2.*cat"),
        (lambda root: yolo(root, "0 .5 .5"), r"a\.txt, line 1"),
        (lambda root: yolo(root, settings="train: [\n"), r"data\.yaml cannot be read"),
        (lambda root: yolo(root, settings="train: images/train"), r"data\.yaml .*names"),
        (lambda root: yolo(root, settings="train: nowhere\nnames: [a]"), r"data\.yaml .*nowhere.*--images"),
        (lambda root: yolo(root, settings=f"{LAUGHS}train: images/train\nnames: *a59"), r"data\.yaml has an alias"),
        (lambda root: yolo(root, settings=f"{LAUGHS}train: *a59\nnames: [a]"), r"data\.yaml has an alias"),
        (lambda root: voc(root / "a.xml", [("cat", (1, 2, "x", 4))]).parent, r"a\.xml, object 1"),
        (lambda root: text(root / "a.xml", "<annotation>").parent, r"a\.xml cannot be read"),
        (
            lambda root: text(root / "a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>').parent,
            r"a\.xml .*DOCTYPE",
        ),
        (lambda root: labelme(root / "a.json", ("cat", "polygon", [1, 2])).parent, r"a\.json, shape 1"),
    ],
)
def test_a_malformed_file_is_refused_with_file_and_record(tmp_path, write, message):
    with pytest.raises(UserError, match=message):
        read_labels(write(tmp_path))


def test_ids_from_zero_as_text_and_no_optional_keys(tmp_path):
    picture(tmp_path / "a.jpg")
    dataset = read_labels(coco(tmp_path / "a.json", annotations=[{"image_id": "0", "iscrowd": "0", "score": 0.5}]))
    assert (dataset.samples[0].annotations, dataset.problems) == ((Annotation(BOX, 0),), [])


def test_a_snapshot_reads_back_exactly(tmp_path):
    rng = np.random.default_rng(0)
    labels = [
        Annotation(
            (*(rng.random(2) * 20).tolist(), *(rng.random(2) * 20 + 25).tolist()),
            n % 2,
            n % 3 == 0,
            n % 5 == 0,
            n or None,
        )
        for n in range(50)
    ]
    names = ["z/a.jpg", "b/a.jpg", "b/back\\slash.jpg"]
    samples = [
        Sample(str(picture(tmp_path / name)), 100, 50, tuple(labels[n:]))
        for name, n in zip(names, (0, 48, 50), strict=True)
    ]
    full = Dataset("", ["zebra", "ant", "unused"], samples)
    bare = replace(full, samples=[sample.without_labels() for sample in samples])
    for dataset in (full, bare, replace(bare, classes=[])):
        write_coco(dataset, tmp_path / "snapshot.json")
        again = read_labels(tmp_path / "snapshot.json", decode=False)
        assert (again.classes, again.samples, again.problems) == (dataset.classes, dataset.samples, [])


def test_reading_needs_neither_torch_nor_detectron2():
    code = "import sys, cst_d2.datasets.check, cst_d2.datasets.snapshot; "
    code += "sys.exit(bool({'torch', 'detectron2'} & {*sys.modules}))"
    assert run_python("-c", code).returncode == 0


def test_one_odd_entry_does_not_refuse_a_coco_file(tmp_path):
    content = json.loads((file := coco(tmp_path / "a.json", [picture(tmp_path / "a.jpg").name])).read_text())
    content["images"] += [{"id": 7}, "b.jpg"]
    content["annotations"].insert(0, None)
    dataset = read_labels(text(file, json.dumps(content)))
    assert (boxes(dataset), [problem.message.partition(" cannot")[0] for problem in dataset.problems]) == (
        [BOX],
        ["entry 2 of the images", "entry 3 of the images", "entry 1 of the annotations"],
    )


def test_a_comment_in_a_class_list_does_not_shift_the_classes(tmp_path):
    yolo(tmp_path).unlink()
    text(tmp_path / "classes.txt", "# my classes\ncat\n#1")
    assert read_labels(tmp_path).classes == ["cat", "#1"]


def test_videos_among_unlabelled_images_are_counted(tmp_path):
    picture(tmp_path / "a.jpg")
    text(tmp_path / "clip.MP4", "")
    assert "videos are left out, unless they are given as --unlabeled: 1" in said(
        read_unlabeled(tmp_path, videos=False)
    )
