"""One micro-batch through Algorithm 1, without a trainer."""

from types import SimpleNamespace

from cst_d2.semisup.terms import LabeledViews


def accumulate_gradients(model, batch, backward):
    """Hands each term of the loss to `backward`. The result has the named `losses`, and the `pseudo_labels`."""
    outcome = SimpleNamespace(losses={}, pseudo_labels=[])

    def learn(terms):
        for term in terms:
            backward(term.total())
            outcome.losses |= {f"{term.name}/{name}": loss.detach() for name, loss in term.losses.items()}

    learn(model.supervised_losses(LabeledViews.from_batch(batch, model.stem)))
    if batch.strong:
        outcome.pseudo_labels = model.label(batch.weak)
        learn(model.unsupervised_losses(batch, outcome.pseudo_labels))
    return outcome
