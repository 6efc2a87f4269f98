"""One micro-batch through Algorithm 1, without a trainer."""


def accumulate_gradients(model, batch, backward):
    """Hands each term of the loss to `backward`. The result has the named `losses`, and the `pseudo_labels`."""
    return model.accumulate_gradients(batch, backward)
