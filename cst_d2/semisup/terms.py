"""What goes into the losses of Algorithm 1, and what comes out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cst_d2.data.loader import Batch
from cst_d2.modeling.detector import Detector, Targets
from cst_d2.modeling.sharing import SharedStem, View


@dataclass(frozen=True)
class LabeledViews:
    """The labelled part of a micro-batch, prepared once for all the networks that learn from it.

    Attributes:
        features: Gives a network's features of the views. The frozen part runs only for the first network.
        targets: The true labels of each view.
        share: This micro-batch's part of the update's labelled images.
    """

    features: View
    targets: Targets
    share: float

    @classmethod
    def from_batch(cls, batch: Batch, stem: SharedStem) -> LabeledViews:
        """Takes the labelled views of `batch`, for the networks that share `stem`."""
        return cls(stem.view(batch.labeled), Targets(batch.targets, progress=batch.progress), batch.labeled_share)


@dataclass(frozen=True)
class LossTerm:
    """One student's supervised or unsupervised loss on one micro-batch: a term of Equation 1.

    Attributes:
        name: Its name in the log, such as `student1/labeled`.
        student: The network whose loss it is.
        losses: The detector's scalar losses, by name.
        share: This micro-batch's part of the update's images.
        weight: α for an unsupervised loss.
    """

    name: str
    student: Detector
    losses: dict[str, Tensor]
    share: float
    weight: float = 1.0

    def total(self) -> Tensor:
        """Returns the scalar that this term adds to the student's loss (line 15)."""
        return torch.stack(list(self.losses.values())).sum() * (self.share * self.weight)
