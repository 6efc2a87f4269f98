"""Which of the two ways to train a config asks for."""

from detectron2.config import CfgNode


def uses_cached_views(cfg: CfgNode) -> bool:
    """Says whether a run trains on cached views with voted pseudo-labels, as the default detector does.

    Otherwise it trains as the paper does: on new views at every step, which the teachers label at once.
    """
    return cfg.INPUT.CACHE.MEGABYTES > 0
