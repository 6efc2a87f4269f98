"""The readers of label formats, and what they share. `recognize.FORMATS` lists them."""
