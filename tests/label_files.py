"""Writes small label files of each format, and says what was read from them."""

import json
from pathlib import Path

from PIL import Image

BOX = (10, 20, 40, 30)
ROW = "0 0.25 0.5 0.3 0.2"  # BOX on an image of 100 × 50


def picture(file, size=(100, 50)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise(size, 50).save(file)
    return file


def text(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode())
    return file


def coco(file, names=("a.jpg",), annotations=({},), categories=({"id": 1, "name": "cat"},), size=(100, 50)):
    content = {
        "images": [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)],
        "annotations": [
            {"id": n, "image_id": 0, "category_id": 1, "bbox": [10, 20, 30, 10]} | each
            for n, each in enumerate(annotations)
        ],
        "categories": categories,
    }
    return text(file, json.dumps(content))


def voc(file, objects=(("cat", BOX),), head=""):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    return text(
        file, f"<annotation>{head}\n{''.join(template.format(name, *box) for name, box in objects)}</annotation>"
    )


def labelme(file, *shapes, image="a.jpg"):
    shapes = [dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=False)) for shape in shapes]
    return text(file, json.dumps({"shapes": shapes, "imagePath": image}, ensure_ascii=False))


def cvat(file, names=("a.jpg",), shapes='<box label="cat" xtl="10" ytl="20" xbr="40" ybr="30"/>', subsets=None):
    images = (
        f'<image name="{name}" subset="{subset}" width="100" height="50">{shapes}</image>'
        for name, subset in zip(names, subsets or ["default"] * len(names), strict=True)
    )
    meta = "<meta><job><labels><label><name>cat</name></label></labels></job></meta>"
    return text(file, f"<annotations><version>1.1</version>{meta}{''.join(images)}</annotations>")


def region(**value):
    """One result of a Label Studio annotation, by default BOX."""
    value = value or {"x": 10, "y": 40, "width": 30, "height": 20, "rectanglelabels": ["cat"]}
    return {"original_width": 100, "original_height": 50, "value": value}


def label_studio(file, names=("a.jpg",), results=None):
    annotations = [{"result": results or [region()]}]
    return text(file, json.dumps([{"annotations": annotations, "data": {"image": name}} for name in names]))


def box_table(file, names=("a.jpg",)):
    return text(file, "image,class,xmin,ymin,xmax,ymax\n" + "".join(f"{name},cat,10,20,40,30\n" for name in names))


def yolo(root, rows=ROW, settings="train: images/train\nnames: [cat]"):
    picture(root / "images/train/a.jpg")
    text(root / "labels/train/a.txt", rows)
    return text(root / "data.yaml", settings)


def boxes(dataset):
    return [annotation.box for sample in dataset.samples for annotation in sample.annotations]


def files(dataset, root):
    return [Path(sample.file).relative_to(root).as_posix() for sample in dataset.samples]


def said(dataset):
    return "\n".join(f"{Path(problem.file).name}: {problem.message}" for problem in dataset.problems)
