"""The network `supervised`: the same pairs, trained beside the others without the unlabelled images."""

import json

import numpy as np
import pytest
import torch
from helpers import TINY_DEFAULT

import cst_d2
from cst_d2.datasets.generated import write_shapes
from cst_d2.engine import evaluation
from cst_d2.evaluation.evaluate import Evaluation
from cst_d2.evaluation.gain import gain_over_control
from cst_d2.evaluation.scores import score
from cst_d2.runs.weight_files import read_file, read_weights
from cst_d2.structures.dataset import Annotation, Dataset, Sample
from cst_d2.structures.detections import Detections

TINY = TINY_DEFAULT | {"INPUT.MAX_SIZE_TEST": 64, "SOLVER.AMP.ENABLED": False, "DATALOADER.NUM_WORKERS": 0}
TINY |= {"SEMISUPNET.CORNERS.MODEL": "", "SEMISUPNET.VOTE_ZOOMS": (1.0,), "SEMISUPNET.BURN_UP_STEP": 2}
TINY |= {"SOLVER.MAX_ITER": 4, "INPUT.CACHE.FIRST_VIEWS": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    files = {name: write_shapes(root / name, 4, seed, size=64) for seed, name in enumerate(("labeled", "val"))}
    return files | {"labeled_count": 2}


def head(state, network):
    return torch.cat([state[f"{network}.{layer}.weight"].flatten() for layer in ("class_logits", "backbone.project")])


def test_the_control_is_the_network_of_a_supervised_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cst_d2.modeling.backbone.frozen_vit._TOKEN_DROPOUT", 0)  # the two draw at other times
    runs = [
        cst_d2.train(**data, method=method, out=tmp_path / method, settings=TINY | {"TEST.EVAL_PERIOD": 0})
        for method in ("cst", "supervised")
    ]
    both, alone = (read_file(run / "model_final.pth")["model"] for run in runs)
    assert torch.equal(head(both, "controls.0"), head(alone, "teachers.0"))
    assert not torch.equal(head(both, "controls.0"), head(both, "teachers.0"))
    assert "supervised" not in json.loads((runs[1] / "results.json").read_text())


@pytest.mark.parametrize(("control_ap", "default"), [(30, "fused"), (60, "supervised")])
def test_the_control_keeps_its_own_best_step_and_is_the_default_if_it_wins(
    control_ap, default, data, tmp_path, monkeypatch
):
    """The teachers are best at step 3, and the control at step 4."""
    states, evaluate = [], evaluation.EvaluationHook._evaluate

    def scripted(hook):
        state = hook.trainer.networks.state_dict()
        states.append({name: head(state, f"{name}.1") for name in ("teachers", "controls")})
        teachers, controls = ([torch.equal(each[name], states[-1][name]) for each in states] for name in states[-1])
        (done,) = evaluate(hook)
        for network, figures in done.results.items():
            figures["AP"] = {
                "fused": [50, 40][teachers.index(True)],
                "supervised": [20, control_ap][controls.index(True)],
            }.get(network, 0)
        return [done]

    monkeypatch.setattr(evaluation.EvaluationHook, "_evaluate", scripted)
    run = cst_d2.train(**data, out=tmp_path, settings=TINY | {"TEST.EVAL_PERIOD": 3})
    best, results = read_file(run / "model_best.pth"), json.loads((run / "results.json").read_text())
    assert torch.equal(head(best["model"], "teachers.1"), states[0]["teachers"])
    assert torch.equal(head(best["model"], "controls.1"), states[1]["controls"])
    assert results["supervised"]["gain"] == {"network": "fused", "AP": 50 - control_ap, "interval": None}
    assert results[default]["default"] and cst_d2.load(run).network == default
    start = read_weights(str(run / "model_best.pth")).best_networks[1]
    kind = "controls" if default == "supervised" else "teachers"
    assert torch.equal(start["class_logits.weight"], best["model"][f"{kind}.1.class_logits.weight"])
    verdict = "added 20.0 AP" if default == "fused" else "trained without them is the default"
    assert all(verdict in (run / name).read_text() for name in ("log.txt", "report.html"))


def test_the_interval_holds_the_true_gain_about_as_often_as_it_says():
    """One network finds 80% of the objects, the other 60%, and neither a false one: their APs differ by 20."""
    box, rng = (0.0, 0.0, 9.0, 9.0), np.random.default_rng(0)
    dataset = Dataset("val", ["a"], [Sample(f"{at}.png", 9, 9, (Annotation(box, 0),)) for at in range(48)])
    hit, inside, widths = Detections(np.array([box]), np.ones(1), np.zeros(1, int)), 0, []
    for _ in range(12):
        chances = {"teacher1": 0.8, "supervised": 0.6}
        found = {name: [hit[: int(draw < chance)] for draw in rng.random(48)] for name, chance in chances.items()}
        done = Evaluation(dataset, found, {name: score(dataset, own) for name, own in found.items()})
        low, high = gain_over_control(done)["interval"]
        inside, widths = inside + (low < 20 < high), [*widths, high - low]
    binomial = 2 * 2.2 * 100 * np.sqrt((0.8 * 0.2 + 0.6 * 0.4) / 48)
    assert inside >= 10 and np.mean(widths) == pytest.approx(binomial, rel=0.2)
