"""What the simulated person does to each image, which its name says."""

NEW_CLASS, NEW_BOX = "smudge", (10, 20, 50, 30)  # x, y, width, height; it takes the place of an image's first box
NAMES = (
    *("accepted.png", "corrected.png", "day 2/corrected é+#1.jpg", "corrected_deep.tif"),
    *("empty.png", "skipped.png", "untouched.png", "draft.png"),
)
REVIEWED = ("corrected", "accepted", "empty")


def action_on(name: str) -> str:
    """Return what the person does to the image of this name."""
    return next(action for action in (*REVIEWED, "skipped", "untouched", "draft") if action in name)
