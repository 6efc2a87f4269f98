"""The CST paper's tables, filled with the figures of a user's runs."""
