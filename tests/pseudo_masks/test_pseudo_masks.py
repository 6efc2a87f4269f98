import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle

from cst_d2.datasets.generated import write_shapes
from cst_d2.datasets.reading import read_labels
from cst_d2.pseudo_masks import write as pseudo_masks
from cst_d2.pseudo_masks.segmenters import DEFAULT_MODEL, Sam2, ellipses
from cst_d2.pseudo_masks.write import write_masks
from cst_d2.utils.errors import UserError


def edited(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
    return content


def test_a_coco_file_keeps_everything_and_gains_masks(tmp_path):
    def change(content):
        content |= {"info": {"description": "ours"}, "licenses": [{"id": 4}]}
        for entry in content["annotations"]:
            entry |= {"id": f"n{entry['id']}", "note": "é"}
        (x, y, width, height), (first, second, third, *_) = content["annotations"][0]["bbox"], content["annotations"]
        first["segmentation"], second["iscrowd"], third["bbox"] = [[x, y, x + width, y, x, y + height]], 1, [5, 5, 0, 0]

    before = edited(data := write_shapes(tmp_path / "set" / "val", 4, 0), change)
    write_masks(data, out := tmp_path / "elsewhere" / "masked.json", "ellipse")
    after = json.loads(out.read_text())
    assert all(after[key] == before[key] for key in ("images", "categories", "licenses"))
    assert after["info"]["description"] == "ours" and "model-labelled" in after["info"]["masks"]
    assert after["annotations"][:3] == before["annotations"][:3]
    for old, new in zip(before["annotations"][3:], after["annotations"][3:], strict=True):
        assert new == old | {"segmentation": new["segmentation"], "mask_model": "ellipse"}
        assert rle.toBbox(new["segmentation"]).tolist() == old["bbox"]
        assert rle.area(new["segmentation"]) == pytest.approx(np.pi / 4 * old["area"], rel=0.04)
    assert all(label.mask for sample in read_labels(out).samples for label in sample.objects)  # it finds the images
    assert [path.name for path in out.parent.iterdir()] == ["masked.json"]
    with pytest.raises(UserError, match="exists"):
        write_masks(data, out, "ellipse")


def test_outlines_that_only_repeat_the_boxes_are_no_masks(tmp_path):
    def change(content):
        for entry in content["annotations"]:
            x, y, width, height = entry["bbox"]
            entry["segmentation"] = [[x, y, x, y + height, x + width, y + height, x + width, y]]

    edited(data := write_shapes(tmp_path / "val", 2, 0), change)
    write_masks(data, tmp_path / "out.json", "ellipse")
    assert all(
        "counts" in each["segmentation"] for each in json.loads((tmp_path / "out.json").read_text())["annotations"]
    )


@pytest.mark.parametrize(("orientation", "size"), [(6, (60, 40)), (8, (60, 40)), (5, (60, 40)), (1, (120, 80))])
def test_a_mask_is_written_in_the_frame_of_its_box(tmp_path, orientation, size):
    (exif := Image.Exif())[274] = orientation
    Image.new("RGB", (60, 40)).save(tmp_path / "a.jpg", exif=exif)
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "egg"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [4, 8, 30, 12]}],
    }
    (tmp_path / "in.json").write_text(json.dumps(content))
    write_masks(tmp_path / "in.json", tmp_path / "out.json", "ellipse")
    code = json.loads((tmp_path / "out.json").read_text())["annotations"][0]["segmentation"]
    assert code["size"] == list(size[::-1]) and rle.toBbox(code).tolist() == [4, 8, 30, 12]


def test_an_image_that_nobody_opened_in_cvat_does_not_become_background(tmp_path):
    write_shapes(tmp_path / "images", 2, 0)
    width, height = Image.open(tmp_path / "images" / "0001.png").size
    box = '<box label="egg" xtl="5" ytl="5" xbr="30" ybr="30"/>'
    images = [
        f'<image id="{number}" name="000{number}.png" width="{width}" height="{height}">{boxes}</image>'
        for number, boxes in ((1, box), (2, ""))
    ]
    (tmp_path / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    write_masks(tmp_path / "annotations.xml", tmp_path / "out.json", "ellipse")
    assert [len(sample.objects) for sample in read_labels(tmp_path / "out.json").samples] == [1]


def test_yolo_is_converted_and_a_stopped_job_goes_on(tmp_path, monkeypatch):
    write_shapes(tmp_path / "images", 6, 0)
    (tmp_path / "labels").mkdir()
    for number in range(1, 6):
        (tmp_path / "labels" / f"{number:04}.txt").write_text("0 0.5 0.5 0.25 0.25\n0 0.2 0.2 0.1 0.1\n")
    (data := tmp_path / "data.yaml").write_text("train: images\nnames: [egg]\n")
    encoded = []

    def counting(image, boxes):
        encoded.append(len(boxes))
        if len(encoded) == 3:
            raise KeyboardInterrupt
        return ellipses(image, boxes)

    write_masks(data, tmp_path / "unbroken.json", "ellipse")
    monkeypatch.setattr(pseudo_masks, "build_segmenter", lambda model: counting)
    with pytest.raises(KeyboardInterrupt):
        write_masks(data, tmp_path / "out.json", "ellipse")
    with (tmp_path / ".out.json.journal").open("a") as journal:
        journal.write('["half a li')
    write_masks(data, tmp_path / "out.json", "ellipse")
    assert encoded == [2] * 6
    assert len(read_labels(tmp_path / "out.json").samples) == 5  # the sixth is not labelled, and no background
    assert (tmp_path / "out.json").read_text() == (tmp_path / "unbroken.json").read_text()


@pytest.mark.parametrize("seed", range(5))
def test_any_box_gets_a_mask_inside_it(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, (29, 19), (40, 2))
    boxes = np.c_[corners, np.minimum(corners + rng.exponential(4, (40, 2)) + 0.01, (30, 20))]
    for box, mask in zip(boxes, ellipses(np.zeros((20, 30, 3)), boxes), strict=True):
        bounds = mask.bounds(20, 30)
        assert mask.pixels(20, 30).any()
        assert (bounds[:2] >= np.floor(box[:2])).all() and (bounds[2:] <= np.floor(box[2:]) + 1).all()


def test_sam_2_outlines_shapes_as_the_librarys_own_pipeline_does(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    with pytest.raises(UserError, match="could not be downloaded or read"):
        Sam2(str(tmp_path))
    try:
        segmenter, processor = Sam2(DEFAULT_MODEL), transformers.Sam2Processor.from_pretrained(DEFAULT_MODEL)
    except UserError, OSError:
        pytest.skip("SAM 2 cannot be downloaded")
    y, x = np.mgrid[:120, :200]
    triangle, cross = (x > 20) & (y < 100) & (x - 20 < y - 20), (abs(x - 150) < 30) & (abs(y - 50) < 12)
    image = np.full((120, 200, 3), 40, np.uint8)
    image[triangle], image[cross] = (250, 200, 30), (90, 200, 250)
    boxes = np.array([[21, 22, 99, 100], [121, 39, 160, 62]], dtype=float)  # the second cuts its object

    seen, encode = [], segmenter._network.get_image_embeddings
    monkeypatch.setattr(segmenter._network, "get_image_embeddings", lambda batch: seen.append(batch) or encode(batch))
    first, second = (mask.pixels(120, 200) for mask in segmenter(image, boxes))
    assert (first & triangle).sum() / (first | triangle).sum() > 0.9
    assert second[39:62, 121:160].sum() == second.sum() > 400
    (batch,) = seen
    assert torch.allclose(batch, processor(images=image, return_tensors="pt")["pixel_values"], atol=0.04)
