import pytest
from detectron2.modeling import build_model
from helpers import instances, liven, random_batch, sample, tiny_config

from cst_d2.semisup.quota import ClassQuota
from cst_d2.semisup.recipe import OnlineRecipe


def scored(scores, classes):
    return instances([[0, 0, 9, 9]] * len(scores), classes, scores=scores)


def test_each_teachers_threshold_lets_the_quota_through():
    quota = ClassQuota(share=0.5, teachers=2, classes=3)
    quota.set_labeled([sample(*[[0, 0, 9, 9, 0]] * 4, [0, 0, 9, 9, 1]), sample([0, 0, 9, 9, 1])])  # 2, 1 and 0 an image
    first = [scored([0.955, 0.705, 0.305], [0, 0, 1]), scored([0.855, 0.605, 0.405], [0, 0, 2])]
    quota.observe([first, [scored([0.555, 0.455], [1, 1]), scored([], [])]])
    assert not quota.thresholds().any()  # until the update ends
    quota.update()
    # Two images: two boxes of class 0 may pass, one of class 1, and none of class 2.
    assert quota.thresholds().flatten().tolist() == pytest.approx([0.71, 0, 0.41, 0, 0.46, 0])


def test_boxes_beyond_the_quota_become_unsure():
    cfg = tiny_config("SEMISUPNET.CLASS_QUOTA 1 SEMISUPNET.BURN_UP_STEP 0")
    model = build_model(cfg)
    liven(model.teachers[0])
    recipe = OnlineRecipe(cfg, model, data=None)
    recipe.quota.set_labeled([sample(*([0, 0, 9, 9, category] for category in range(3)))])
    before = recipe.pseudo_labels(random_batch())[0][0]
    recipe.finish_step(1)
    after = recipe.pseudo_labels(random_batch())[0][0]
    assert (len(before), len(after), before.gt_ignore.any()) == (5, 5, False)
    assert after.gt_classes[~after.gt_ignore].bincount(minlength=3).max() <= 1
