"""The pictures of the manual."""

import json

import draw_pictures
from build_site import PAGES, ROOT


def test_every_picture_is_small_and_shown():
    pictures = [file for file in (ROOT / "docs").iterdir() if file.suffix in (".jpg", ".png", ".svg")]
    text = "".join(page.read_text() for page in PAGES)
    assert [file.name for file in pictures if file.stat().st_size >= 300_000 or f"{file.name})" not in text] == []


def test_the_plot_takes_each_score_from_a_run_of_the_benchmark(tmp_path, monkeypatch):
    runs = [("blood8/default/seed0", 8, 70), ("blood8/default/seed1", 8, 72), ("blood30/default/seed0", 30, 75)]
    for name, count, ap in [*runs, ("blood8/all_labels/seed0", 850, 80), ("blood8/no_votes/seed0", 8, 1)]:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "split.json").write_text(json.dumps({"labeled": ["a.jpg"] * count}))
        (tmp_path / name / "accuracy.json").write_text(json.dumps({"fused": ap, "supervised": ap - 2, "teacher1": 9}))
    expected = {True: {8: [70, 72], 30: [75]}, False: {8: [68, 70], 30: [73], 850: [9]}}
    assert draw_pictures.read_scores([tmp_path]) == {"blood": expected}
    monkeypatch.setattr(draw_pictures, "DOCS", tmp_path)
    draw_pictures.labels([tmp_path])
    assert 0 < (tmp_path / "labels.png").stat().st_size < 300_000
