"""Random data sets in every format, with links, copies and siblings, through chains of runs."""

import random
import shutil
from pathlib import Path

import pytest
from label_files import BOX, ROW, coco, labelme, text, voc
from pictures import CHANGES, save, start

SPELLINGS = {"train": ("train", "Train", "training"), "val": ("val", "valid", "Validation"), "test": ("test", "Test")}
CLASSES = ("cat", "dog")


class World:
    """Knows, by a file's unique name, which picture it shows and which source that has."""

    def __init__(self, root, seed):
        self.root, self.rng, self.picture, self.source = root, random.Random(seed), {}, {}

    def image(self, folder, *, labeled=True):
        """Of 120 pictures, 30 are augmented photos and 30 are frames, three to a source. Some are drawn twice."""
        rng, serial = self.rng, len(self.picture)
        number = rng.randrange(120)
        source = number // 3 if number < 60 else number
        stem = (f"photo{source}_jpg.rf.{serial}", f"cam{source}_frame_{serial}", f"IMG_{serial}")[min(number // 30, 2)]
        file = folder / (stem + rng.choice((".png", ".jpg", ".JPG", ".bmp")))
        self.picture[file.name], self.source[file.name] = number, source
        save(file, number, rng.choice(("same", "larger", "mirrored") if labeled else list(CHANGES)))
        if rng.random() < 0.15:
            file.symlink_to(file.rename(self.root / f"blob{serial}"))
        elif rng.random() < 0.04:
            file.write_bytes(b"damaged")
        return file

    def folder(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.rng.random() < 0.25:
            (target := self.root / f"linked{len(self.picture)}{path.parent.name}").mkdir()
            path.symlink_to(target)
        return path

    def labeled(self, root, splits):
        """Writes a set in a random format. Gives its path, and the names of the images in each split."""
        rng, listed = self.rng, {}
        kind = rng.choice(("coco", "yolo", "darknet", "voc", "labelme"))
        for split in splits:
            spelt = rng.choice(SPELLINGS[split]) if len(splits) > 1 else ""
            inner = {"yolo": f"images/{spelt}", "darknet": "images", "voc": "JPEGImages"}.get(kind, spelt)
            folder = self.folder(root / inner) if spelt and spelt in inner else root / inner
            files = [self.image(folder) for _ in range(12 if split == "train" else 4)]
            listed[split], categories = {file.name for file in files}, [rng.randrange(2) for _ in files]
            if kind == "coco":
                boxes = [{"image_id": at, "category_id": each} for at, each in enumerate(categories)]
                classes = [{"id": at, "name": name} for at, name in enumerate(CLASSES)]
                coco(folder / "_annotations.coco.json", [file.name for file in files], boxes, classes, size=(0, 0))
            for file, category in zip(files, categories, strict=True):
                if kind == "voc":
                    voc(root / "Annotations" / f"{file.stem}.xml", [(CLASSES[category], BOX)])
                elif kind == "labelme":
                    labelme(
                        file.with_suffix(".json"), (CLASSES[category], "rectangle", [BOX[:2], BOX[2:]]), image=file.name
                    )
                elif kind != "coco":
                    text(root / inner.replace("images", "labels") / f"{file.stem}.txt", f"{category}{ROW[1:]}")
                    text(root / "classes.txt", "\n".join(CLASSES))
            if spelt and kind == "voc":
                text(root / "ImageSets/Main" / f"{spelt}.txt", "\n".join(file.stem for file in files))
            elif spelt and kind == "darknet":
                text(root / f"{spelt}.txt", "\n".join(f"images/{file.name}" for file in files))
        return root, listed


@pytest.mark.parametrize("seed", [*range(5), 55])
def test_no_picture_or_source_is_on_both_sides_and_every_image_is_used_or_reported(seed, tmp_path):
    world, init, trained = World(tmp_path, seed), None, set()
    rng = world.rng
    for generation in range(3):
        root = tmp_path / f"data{generation}"
        layouts = (["train"], ["train"], ["train", "val"], ["train", "val", "test"])
        sets = [world.labeled(root / f"set{at}", rng.choice(layouts)) for at in range(rng.randint(1, 2))]
        pools = [root / f"pool{at}" for at in range(rng.randint(0, 2))]
        given = {world.image(pool, labeled=False).name for pool in pools for _ in range(5)}
        given |= {name for _, listed in sets for names in listed.values() for name in names}
        val = None
        if not any("val" in listed for _, listed in sets) and rng.random() < 0.3:
            val, listed = world.labeled(root / "scored", ["val"])
            given |= listed["val"]

        run = tmp_path / f"run{generation}"
        chosen = start(run, init, labeled=[path for path, _ in sets], unlabeled=pools, val=val)
        parts = [sample.file for sample in chosen.labeled.samples + chosen.unlabeled.samples]
        used, held, reported = (
            [Path(file).name for file in files]
            for files in (parts, [sample.file for sample in chosen.val.samples], chosen.left_out)
        )
        assert held
        assert sorted(used + held + reported) == sorted(given)
        trained |= set(used)
        for key in (world.picture, world.source):
            assert not {key[name] for name in held} & {key[name] for name in trained}
        assert not {name for _, listed in sets for name in listed.get("test", ())} & set(used)
        if rng.random() < 0.5:
            shutil.rmtree(root)
        if init:
            shutil.rmtree(init)
        init = run
