"""One module for each format of labels."""
