"""Images and video as pixels."""
