"""The config keys that this project adds to Detectron2's, their checks, and the schedule that follows from them."""
