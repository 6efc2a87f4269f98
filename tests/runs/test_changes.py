"""What a change of settings affects when a run is resumed."""

import torch
from helpers import tiny_config

from cst_d2.runs.changes import scoring_settings
from cst_d2.runs.checkpointer import Checkpointer
from cst_d2.runs.folder import FORMAT_VERSION, RunFolder


def test_a_smaller_cache_of_validation_images_keeps_the_scores_but_another_size_does_not():
    settings = scoring_settings(tiny_config("", "TEST.CACHE_MEGABYTES", 900))
    assert settings == scoring_settings(tiny_config("", "TEST.CACHE_MEGABYTES", 0))
    assert settings != scoring_settings(tiny_config("", "INPUT.MAX_SIZE_TEST", 999))


def test_a_best_checkpoint_that_recorded_that_cache_is_not_scored_again(tmp_path):
    folder = RunFolder(tmp_path)
    settings = scoring_settings(tiny_config(""))
    content = {"cst_d2_format": FORMAT_VERSION, "classes": ["cell"], "step": 4, "model": {}}
    torch.save(content, folder.final)
    torch.save(content | {"AP": 50.0, "scored_with": settings | {"TEST.CACHE_MEGABYTES": "900"}}, folder.best)

    class NoOptimizer:
        def load_state_dict(self, content):
            pass

    checkpointer = Checkpointer(folder, torch.nn.Module(), NoOptimizer(), ["cell"], {})
    assert checkpointer.resume() == 4
    assert checkpointer.best["teachers"].settings == settings
