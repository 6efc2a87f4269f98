"""What `predict` writes: pictures, video, counts, label files and tasks for labelling tools."""
