import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from helpers import GUESSING, run_python, same_tensors, tiny_config

from cst_d2.report import write_report
from cst_d2.report.trainer import train_and_report
from cst_d2.utils.errors import UserError

pytestmark = pytest.mark.filterwarnings("error:.*(Glyph|layout|identical)")
NAMES = ["<script>alert(1)</script>", "=1+1", "$x^$", "_a", '"><img src=x>', "{{ 1 }}", "ไข่พยาธิ", "虫卵", "a/b " * 40]
PSEUDO = {"Pseudo-labels", "Pseudo-labels per image", "What teacher1 makes of unlabelled images"}
SCORED = {"Scores", "AP per class", "AP on the validation set", "Confusion matrix", "Worst misses"}


class Page(HTMLParser):
    """The texts and table rows of a page, which must be inert and self-contained."""

    def __init__(self, file):
        super().__init__()
        self.texts, self.rows, self._cell = [], [], False
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        assert tag != "script"
        assert all(value.startswith("data:") for key, value in attributes if key in ("src", "href"))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._cell = True

    def handle_endtag(self, tag):
        self._cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.texts.append(data)
        if self._cell:
            self.rows[-1][-1] += data


def make_run(folder, settings=""):
    train_and_report(tiny_config(f"{GUESSING} SEMISUPNET.BBOX_THRESHOLD 0.01 {settings}", "OUTPUT_DIR", folder))
    return folder


_MADE = []


@pytest.fixture
def run(shapes, tmp_path, tmp_path_factory):
    """A copy of one real run on 80 classes."""
    if not _MADE:
        _MADE.append(make_run(tmp_path_factory.mktemp("run"), "TEST.DETECTIONS_PER_IMAGE 20"))
    return shutil.copytree(_MADE[0], tmp_path / "run", ignore=shutil.ignore_patterns("*.pth"))


def edit(file, change):
    content = yaml.safe_load(file.read_text()) if file.suffix == ".yaml" else json.loads(file.read_text())
    change(content)
    file.write_text(yaml.safe_dump(content) if file.suffix == ".yaml" else json.dumps(content))


def set_classes(run, names, confusion):
    """Rewrite the run's files as if it had been trained on `names`."""

    def results(content):
        for figures in content.values():
            figures["AP_per_class"] = dict.fromkeys(names, 12.3)

    def evidence(content):
        content["classes"], content["validation"]["confusion"] = names, confusion
        for item in content["validation"]["misses"] + content["validation"]["false_positives"]:
            item |= {"class": 0, "file": f"\udcff{names[0]}", "cause": names[0]}
        for item in content["gallery"]:
            item["classes"] = list(range(len(names)))

    edit(run / "results.json", results)
    edit(run / "evidence.json", evidence)
    line = {"iteration": 4, "pseudo/per_image": 1.0} | {f"pseudo_per_image/{name}": 0.5 for name in names}
    (run / "metrics.json").write_text(json.dumps(line) + "\n")


def test_a_whole_run_has_every_part(run):
    assert write_report([run]) == run / "report.html"
    page = Page(run / "report.html")
    assert {"Loss", "Mean consistency", "end of burn-in", "Main settings", *PSEUDO, *SCORED} <= set(page.texts)
    assert "Cycle self-training with DCR on 4 labelled and 4 unlabelled images · 80 classes · 4 steps" in page.text
    for network, figures in json.loads((run / "results.json").read_text()).items():
        name = network + ", the default" * figures.get("default", False)
        assert f"{name} {figures['AP']:.1f} AP {figures['AP50']:.1f} AP50" in page.text
    assert "60 more" in page.texts
    assert write_report([run], run / "new" / "page.html").read_bytes() == (run / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("settings", "said", "absent"),
    [
        ("SEMISUPNET.UNSUP_LOSS_WEIGHT 0", "Supervised training on 4 labelled images", {"end of burn-in", *PSEUDO}),
        ("SEMISUPNET.PAIRS 1 SEMISUPNET.DCR.ENABLED False", "Unbiased Teacher", {"fused", "Mean consistency"}),
        ("DATASETS.TEST ()", "it has no validation set", SCORED),
    ],
)
def test_a_page_leaves_out_what_its_run_lacks(settings, said, absent, shapes, tmp_path):
    page = Page(write_report([make_run(tmp_path, f"TEST.DETECTIONS_PER_IMAGE 5 {settings}")]))
    assert said in page.text
    assert not absent & set(page.texts)


def test_a_run_stopped_early(run):
    for name in ("results.json", "evidence.json"):
        (run / name).unlink()
    first, second, *_ = (run / "metrics.json").read_text().splitlines(keepends=True)
    (run / "metrics.json").write_text(first + second[:30])
    page = Page(write_report([run]))
    assert "unfinished: 1 of 4 steps" in page.text and "not been evaluated yet" in page.text and "Loss" in page.texts
    for name in ("metrics.json", "split.json"):
        (run / name).unlink()
    assert "unfinished: 0 of 4 steps" in Page(write_report([run])).text


def test_evidence_of_other_scores_is_not_shown(run):
    edit(run / "results.json", lambda results: results["teacher1"].update(AP=99.0, step=None))
    page = Page(write_report([run]))
    assert "Confusion matrix" not in page.texts and "no evidence.json that belongs to these scores" in page.text


def test_the_matrix_has_labels_in_rows_and_agrees_with_the_class_table(run):
    set_classes(run, ["cat", "dog"], [[0, 0, 5], [0, 1, 2], [1, 2, 3], [2, 0, 4]])
    rows = Page(write_report([run])).rows
    start = rows.index(["", "cat", "dog", "background"])
    assert rows[start + 1 : start + 4] == [["cat", "5", "2", ""], ["dog", "", "", "3"], ["background", "4", "", "–"]]
    assert ["cat", *["12.3"] * 3, "7", "2", "4"] in rows and ["dog", *["12.3"] * 3, "3", "3", "2"] in rows


@pytest.mark.parametrize("names", [NAMES, NAMES[:1], ["background"]], ids=len)
def test_names_stay_text(names, run, tmp_path):
    set_classes(run, names, [[0, 0, 1]])
    other = shutil.copytree(run, tmp_path / "<script>$_^$ 虫")
    assert set(names) <= set(Page(write_report([other])).texts)
    assert {other.name, *names} <= set(Page(write_report([run, other], tmp_path / "both.html")).texts)


def test_a_long_run_gives_a_small_page(run):
    short = write_report([run]).stat().st_size
    line = json.loads((run / "metrics.json").read_text().splitlines()[3])
    lines = (line | {"iteration": 20 * step, "loss/labeled": step % 7} for step in range(1, 9001))
    (run / "metrics.json").write_text("".join(json.dumps(each) + "\n" for each in lines))
    assert write_report([run]).stat().st_size < short + 100_000


def test_a_comparison(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (shutil.copytree(run, Path(parent, "run")) for parent in "ab")
    edit(second / "config.yaml", lambda config: config.update(SEED=7, OUTPUT_DIR="elsewhere"))
    assert write_report([first, second, first.resolve()]) == Path("comparison.html")
    page = Page(Path("comparison.html"))
    assert page.rows[-2:] == [["Setting", "a/run", "b/run"], ["SEED", "0", "7"]]
    assert "sets differ" not in page.text and "classes differ" not in page.text

    edit(second / "evidence.json", lambda evidence: evidence["validation"].update(fingerprint="other"))
    set_classes(second, ["egg"], [])
    (run / "results.json").unlink()
    page = Page(write_report([first, second, run]))
    assert "validation sets differ" in page.text and "classes differ" in page.text and "no scores" in page.text
    assert ["egg", "–", "12.3"] in page.rows


def test_mistakes_are_named(run, tmp_path):
    with pytest.raises(UserError, match="at least one"):
        write_report([])
    with pytest.raises(UserError, match="nowhere is not a run's folder"):
        write_report([run, tmp_path / "nowhere"])
    with pytest.raises(UserError, match="is a folder"):
        write_report([run], tmp_path)
    (run / "results.json").write_text("{")
    with pytest.raises(UserError, match=r"results\.json is damaged"):
        write_report([run])
    (run / "config.yaml").write_text("name: something else")
    with pytest.raises(UserError, match="not written by cst_d2"):
        write_report([run])


def test_only_a_report_is_replaced(run, tmp_path):
    page = write_report([run], tmp_path / "page")
    assert write_report([run], page) == page
    for name, content in {"labels.json": '{"images": []}', "index.html": "<!doctype html><title>Mine</title>"}.items():
        (file := tmp_path / name).write_text(content)
        with pytest.raises(UserError, match="is not a report"):
            write_report([run], file)
        assert file.read_text() == content


def test_a_page_says_what_the_validation_images_chose_and_takes_a_users_own_entries(run, tmp_path):
    def results(content):
        content["teacher1"].pop("default", None)
        content["teacher2"] |= {"default": True, "bbox": {"AP": None}}
        content |= {"supervised": dict(content["teacher1"]), "notes": "mine"}

    def config(content):
        content["TEST"]["RESULT"], content["MODEL"]["DETECTOR"] = "best", "MyDetector"
        content["MINE"] = {"LAYERS": [{"width": 3}], "NOTHING": None, "EMPTY": {}}

    other = shutil.copytree(run, tmp_path / "other")
    edit(other / "results.json", results), edit(other / "config.yaml", config)
    with (other / "metrics.json").open("a") as log:
        log.write('{"iteration": 4, "phase": "done", "loss/labeled": NaN}\n')
    for runs in ([other], [run, other]):
        text = Page(write_report(runs, tmp_path / "page.html")).text
        said = ("also chose the checkpoint, the default network and the score", "teacher2 (default)", "MyDetector")
        assert all(words in text for words in said)
    assert "also chose the score thresholds" in Page(write_report([run])).text


def test_a_run_without_the_cycle_is_not_called_cycle_self_training(run):
    edit(run / "config.yaml", lambda config: config["SEMISUPNET"].update(CYCLE=False))
    assert "Two-pair self-training with DCR on 4 labelled" in Page(write_report([run])).text


def test_a_report_needs_neither_torch_nor_detectron2(run):
    code = "import sys; sys.modules.update(torch=None, detectron2=None); import cst_d2.report as r; "
    done = run_python("-c", code + "r.write_report(sys.argv[1:])", run, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (0, "")


def test_the_papers_figures_come_from_real_runs_and_leave_training_as_it_was(shapes, tmp_path):
    cst, plain = (
        make_run(tmp_path / name, f"SOLVER.PROBE_PERIOD {period}") for name, period in (("cst", 1), ("plain", 0))
    )
    assert same_tensors(*(torch.load(run / "model_final.pth")["model"] for run in (cst, plain)))
    figures = ["Figure 1a", "Figure 1b", "Figure 5a", "Figure 5b", "T1 and S2"]
    assert all(
        name in Page(cst / "report.html").text for name in [*figures, "T2 and its own S2", "Precision and recall"]
    )
    assert "Figure 1a" not in Page(plain / "report.html").text
    page = Page(write_report([cst, plain], tmp_path / "both.html"))
    assert all(name in page.text for name in [*figures, "Figure 4", "Figure 5c"])
    assert page.text.count("Labels of") == page.text.count("cst, fused") == 4
    assert page.text.count("plain, teacher1") == 4 + 1  # it also heads a column of the table of classes
