import torch
from helpers import random_batch, random_image, tiny_config

from cst_d2.engine.jobs import build_trainer

SHALLOW = """MODEL.BACKBONE.NAME build_pyramid  MODEL.BACKBONE.NECK hrfpn  MODEL.BACKBONE.FREEZE_AT 1
    MODEL.RESNETS.OUT_FEATURES ['res2']  MODEL.FPN.IN_FEATURES ['res2']  MODEL.RPN.IN_FEATURES ['p2']
    MODEL.ROI_HEADS.IN_FEATURES ['p2']  MODEL.ANCHOR_GENERATOR.SIZES [[24]]"""


def test_compiled_steps_give_the_same_checkpoint_and_both_students_share_the_code(shapes):
    """The graphs that `torch.compile` captures are run as they are, since generating code for them takes minutes."""
    graphs, states = [], []
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph.forward):
        for enabled in (False, True):
            trainer = build_trainer(tiny_config(f"{SHALLOW} SOLVER.WARMUP_ITERS 0 SOLVER.COMPILE {enabled}"))
            trainer.run_step([random_batch(unlabeled=False)])
            trainer.model([{"image": random_image()}])  # detection outside a step is never compiled
            states.append(trainer.model.state_dict())
            assert len(graphs) == 4 * enabled  # the frozen part, the rest of the backbone, the RPN's head, the box head
    torch.testing.assert_close(*states, rtol=1e-5, atol=1e-7)
