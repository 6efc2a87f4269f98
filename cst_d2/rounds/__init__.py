"""The egg paper's system: train an ensemble, let it label the unlabelled images, fine-tune, and repeat."""
