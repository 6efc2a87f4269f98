"""Which network of a rounds folder predicts by default. This needs no PyTorch, so that reports can ask too."""

from typing import Any

from cst_d2.runs.folder import FUSED


def best_of_rounds(summary: dict[str, Any]) -> str:
    """Returns the network with the highest validation AP in the round that is the result.

    Args:
        summary: The content of rounds.json.

    Returns:
        A member's name, or `fused` for the ensemble. The ensemble also wins a tie, and a round that has no scores.
    """
    if summary["result"] is None:
        return FUSED
    scores = summary["rounds"][summary["result"]].get("scores")
    if not scores:
        return FUSED
    return max(scores, key=lambda network: (scores[network]["AP"], network == FUSED))
