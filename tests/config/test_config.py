import json
import re

import pytest
from detectron2.config import get_cfg
from helpers import BASE, NARROW, ROOT, TINY_ENCODER, metrics

from cst_d2.config.defaults import add_cst_config
from cst_d2.config.files import dump_config, load_config
from cst_d2.config.schedule import burn_in_steps
from cst_d2.engine.jobs import train
from cst_d2.utils.dotted import flatten
from cst_d2.utils.errors import UserError

CONFIGS = ROOT / "configs"
PAPER = sorted(
    str(path.relative_to(CONFIGS).with_suffix(""))
    for folder in ("coco", "voc", "ablations")
    for path in (CONFIGS / folder).glob("*.yaml")
    if path.stem != "base" and "plus" not in path.stem
)
BURN_IN = {"0.5": 1000, "1": 2000, "2": 6000, "5": 12000, "10": 20000, "100": 90000}


def paper(name, *overrides):
    return load_config(CONFIGS / f"{name}.yaml", overrides)


def differences(name, base):
    inherited = dict(flatten(paper(base)))
    return {key: value for key, value in flatten(paper(name)) if inherited[key] != value}


@pytest.mark.parametrize("name", PAPER)
def test_shared_values_are_the_papers(name):
    cfg = paper(name)
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MOMENTUM, cfg.SOLVER.WEIGHT_DECAY, cfg.SOLVER.STEPS) == (0.01, 0.9, 1e-4, ())
    assert (cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.BACKBONE.FREEZE_AT, cfg.MODEL.RESNETS.NORM) == (50, 2, "FrozenBN")
    assert (cfg.MODEL.RPN.POSITIVE_FRACTION, cfg.MODEL.ROI_HEADS.FOCAL_GAMMA) == (0.25, 1.5)
    assert cfg.MODEL.WEIGHTS == "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
    assert cfg.SEMISUPNET.BBOX_THRESHOLD == 0.7
    assert (0.999 if name.startswith("voc") else 0.9996) == cfg.SEMISUPNET.EMA_KEEP_RATE
    assert tuple(range(480 if name.startswith("voc") else 640, 801, 32)) == cfg.INPUT.MIN_SIZE_TRAIN
    assert cfg.SOLVER.IMG_PER_BATCH_LABEL == cfg.SOLVER.IMG_PER_BATCH_UNLABEL == 8 * cfg.SOLVER.IMG_PER_PASS
    assert f"output/{name}" == cfg.OUTPUT_DIR
    is_baseline = "/ut_" in name or "/supervised_" in name
    assert is_baseline == cfg.INPUT.STRONG.SWAP_RED_AND_BLUE == cfg.INPUT.STRONG.UNIFORM_RATIOS


@pytest.mark.parametrize("percent", BURN_IN)
def test_coco_rows(percent):
    cst, ut, supervised = (paper(f"coco/{method}_{percent}pct") for method in ("cst", "ut", "supervised"))
    for cfg in (cst, ut, supervised):
        assert (360000 if percent == "100" else 180000) == cfg.SOLVER.MAX_ITER
        assert (float(percent), 32) == (cfg.DATALOADER.SUP_PERCENT, cfg.SOLVER.IMG_PER_BATCH_LABEL)
        assert (("coco_2017_unlabel",) if percent == "100" else ()) == cfg.DATASETS.TRAIN_UNLABEL
    assert (burn_in_steps(cst), burn_in_steps(supervised)) == (BURN_IN[percent], cst.SOLVER.MAX_ITER)
    assert burn_in_steps(ut) == (90000 if percent == "100" else 2000)
    semi = cst.SEMISUPNET
    assert (semi.PAIRS, semi.CYCLE, semi.UNSUP_LOSS_WEIGHT, semi.NORMALIZER) == (2, True, 4, "pooled")
    assert dict(semi.DCR) == {"ENABLED": True, "MEASURE": "l1", "JS_POWER": 2, "PARTNER": "other_teacher"}
    assert (ut.SEMISUPNET.PAIRS, ut.SEMISUPNET.DCR.ENABLED) == (1, False)
    assert (2 if percent == "100" else 4) == ut.SEMISUPNET.UNSUP_LOSS_WEIGHT


@pytest.mark.parametrize(("method", "pairs", "alpha", "batch"), [("cst", 2, 4, 32), ("ut", 1, 2, 16)])
def test_voc_rows(method, pairs, alpha, batch):
    for suffix, more in (("", ()), ("_additional", ("coco_2017_for_voc20",))):
        cfg = paper(f"voc/{method}_voc{suffix}")
        assert (burn_in_steps(cfg), cfg.SOLVER.MAX_ITER, cfg.INPUT.MIN_SIZE_TEST) == (30000, 180000, 600)
        assert (cfg.DATASETS.TRAIN_LABEL, cfg.DATASETS.TEST) == (("voc_2007_trainval",), ("voc_2007_test",))
        assert ("voc_2012_trainval", *more) == cfg.DATASETS.TRAIN_UNLABEL
        semi = cfg.SEMISUPNET
        assert (pairs, alpha, batch) == (semi.PAIRS, semi.UNSUP_LOSS_WEIGHT, cfg.SOLVER.IMG_PER_BATCH_LABEL)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("table4_ut", {"SEMISUPNET.PAIRS": 1, "SEMISUPNET.DCR.ENABLED": False}),
        ("table4_cycle_only", {"SEMISUPNET.DCR.ENABLED": False}),
        ("table4_dcr_only", {"SEMISUPNET.CYCLE": False}),
        ("table5_js", {"SEMISUPNET.DCR.MEASURE": "js"}),
        ("table6_own_student", {"SEMISUPNET.DCR.PARTNER": "own_student"}),
        ("table6_other_student", {"SEMISUPNET.DCR.PARTNER": "other_student"}),
        ("equation6_printed", {"SEMISUPNET.NORMALIZER": "separate"}),
    ],
)
def test_an_ablation_changes_its_one_thing(name, changed):
    cfg = paper(f"ablations/{name}")
    assert (cfg.DATALOADER.SUP_PERCENT, cfg.SOLVER.IMG_PER_BATCH_LABEL) == (1, 16)
    assert differences(f"ablations/{name}", "ablations/cst") == changed | {"OUTPUT_DIR": f"output/ablations/{name}"}


@pytest.mark.parametrize("percent", BURN_IN)
def test_cst_plus_is_the_default_recipe_on_the_papers_split(percent):
    changed = differences(f"coco/cst_plus_{percent}pct", f"coco/cst_{percent}pct")
    assert changed.pop("OUTPUT_DIR") == f"output/coco/cst_plus_{percent}pct"
    assert not [key for key in changed if key.startswith(("DATASETS.TRAIN_", "DATASETS.TEST", "DATALOADER."))]
    scaled = differences(f"coco/cst_plus_{percent}pct", "custom/vit_large")
    recipe = {key for key in scaled if key.startswith(("MODEL.", "SEMISUPNET."))}
    assert recipe == {"SEMISUPNET.BURN_UP_STEP", "SEMISUPNET.VOTE_ZOOMS"}  # which `cst-d2 train` plans


def test_cst_plus_trains(shapes, tmp_path):
    tiny = f"""MODEL.BACKBONE.BODY {TINY_ENCODER} MODEL.DEVICE cpu DATALOADER.NUM_WORKERS 0 MODEL.FPN.OUT_CHANNELS 16
        INPUT.MIN_SIZE_TRAIN (64,) INPUT.MIN_SIZE_TEST 64 INPUT.CACHE.VIEW_SIZE 64 INPUT.CACHE.FIRST_VIEWS 2
        INPUT.CACHE.VIEWS_PER_STEP 1 SOLVER.IMG_PER_BATCH_LABEL 2 SOLVER.IMG_PER_BATCH_UNLABEL 2 SOLVER.MAX_ITER 2
        SEMISUPNET.BURN_UP_STEP 1 SOLVER.LOG_PERIOD 1 DATASETS.TEST () DATALOADER.SUP_PERCENT 50""".split()
    unset = ["MODEL.WEIGHTS", "", "SEMISUPNET.CORNERS.MODEL", "", "DATALOADER.RANDOM_DATA_SEED_PATH", ""]
    train(paper("coco/cst_plus_1pct", *tiny, *unset, "OUTPUT_DIR", tmp_path))
    assert {"loss/unlabeled", "loss/control"} <= metrics(tmp_path)[1].keys()


# The other shares of COCO differ from 1% only in settings that this test replaces.
@pytest.mark.parametrize("name", [name for name in PAPER if not re.search(r"_(0\.5|2|5|10)pct", name)])
def test_every_paper_config_takes_a_burn_in_step_and_a_cycle_step(name, shapes, tmp_path):
    schedule = ["SOLVER.MAX_ITER", 2, "SEMISUPNET.BURN_UP_STEP", 1, "SOLVER.LOG_PERIOD", 1, "DATASETS.TEST", "()"]
    split = ["DATALOADER.SUP_PERCENT", 50, "DATALOADER.RANDOM_DATA_SEED_PATH", ""]
    train(paper(name, *NARROW, *schedule, *split, "SEMISUPNET.BBOX_THRESHOLD", 0.01, "OUTPUT_DIR", tmp_path))
    first, second = metrics(tmp_path)
    assert "loss/labeled" in first
    assert "loss/unlabeled" not in first
    assert ("loss/unlabeled" in second) == ("supervised" not in name)
    assert ("pseudo/consistency" in second) == ("supervised" not in name)
    dcr = paper(name).SEMISUPNET.DCR  # right after the copy, a teacher and its own student are the same
    assert (second.get("pseudo/consistency", 1) < 1) == (dcr.ENABLED and dcr.PARTNER != "own_student")
    assert second["skipped_steps"] == 0


@pytest.mark.parametrize("name", ["cst_coco", "cst_voc"])
def test_the_quick_configs_reach_cycle_and_evaluation(name, shapes, tmp_path):
    short = ["SOLVER.MAX_ITER", 2, "SEMISUPNET.BURN_UP_STEP", 1, "MODEL.WEIGHTS", "", "INPUT.MAX_SIZE_TRAIN", 64]
    train(paper(f"quick/{name}", *short, "OUTPUT_DIR", tmp_path))
    assert "pseudo/per_image" in metrics(tmp_path)[1]
    assert ("VOC_AP50" in json.loads((tmp_path / "results.json").read_text())["fused"]) == (name == "cst_voc")


def test_every_added_key_is_read_and_documented():
    stock, ours = get_cfg(), get_cfg()
    add_cst_config(ours)
    source = "".join(path.read_text() for path in (ROOT / "cst_d2").rglob("*.py") if path.name != "defaults.py")
    added = {key.rpartition(".")[2] for key in dict(flatten(ours)).keys() - dict(flatten(stock)).keys()}
    assert [key for key in added if not re.search(rf"\.({key}|{key.lower()})\b", source)] == []
    assert [key for key in added if f"{key}`" not in (ROOT / "docs" / "config.md").read_text()] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.MAX_ITERS", "3"], "no setting named SOLVER.MAX_ITERS"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER takes a value like"),
        (["SOLVER.MAX_ITER"], "KEY VALUE pairs"),
        (["SEMISUPNET.DCR.MEASURE", "l2"], "'l1' or 'js'"),
        (["SEMISUPNET.BBOX_THRESHOLD", "70"], "between 0 and 1"),
        (["MODEL.DEVICE", "gpu"], "cpu or cuda"),
        (["SOLVER.IMS_PER_BATCH", "4"], "IMG_PER_BATCH_LABEL"),
        (["INPUT.MIN_SIZE_TRAIN", "()"], "numbers above 0"),
        (["SEMISUPNET.PAIRS", "1"], "DCR compares two pairs"),
        (["INPUT.STRONG.JITTER", "(0.1,0.1,0.1)"], "JITTER must list four"),
        (["INPUT.STRONG.BLUR_SIGMA", "(0,0)"], "BLUR_SIGMA must list two numbers above 0"),
        (["INPUT.STRONG.ERASINGS", "[[0.5,0.1]]"], "ERASINGS must list rows"),
        (["MODEL.ROI_BOX_CASCADE_HEAD.IOUS", "(0.5,0.6)"], "one IoU for each"),
        (["MODEL.DENSE.IN_FEATURES", "[]"], "at least one level"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(BASE, overrides)


def test_a_setting_without_effect_loads_but_starts_no_run(tmp_path):
    cfg = load_config(BASE, ["SOLVER.REFERENCE_WORLD_SIZE", 8, "OUTPUT_DIR", tmp_path])
    with pytest.raises(UserError, match="REFERENCE_WORLD_SIZE has no effect"):
        train(cfg)


def test_a_config_file_cannot_run_code(tmp_path):
    file = tmp_path / "bad.yaml"
    file.write_text(f'SEED: !!python/object/apply:os.mkdir ["{tmp_path}/ran"]')
    with pytest.raises(UserError, match=r"bad\.yaml"):
        load_config(file)
    assert not (tmp_path / "ran").exists()


def test_a_saved_config_loads_as_it_was(tmp_path):
    cfg = paper("voc/ut_voc", "SEMISUPNET.UNSUP_LOSS_WEIGHT", "3")
    (tmp_path / "config.yaml").write_text(dump_config(cfg))
    assert json.loads(json.dumps(load_config(tmp_path / "config.yaml"))) == json.loads(json.dumps(cfg))
