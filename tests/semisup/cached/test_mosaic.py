import numpy as np
import pytest
import torch
from helpers import instances

from cst_d2.semisup.cached.mosaic import Mosaic


@pytest.mark.parametrize("seed", range(8))
def test_a_mosaics_labels_are_its_views_boxes_moved_and_clipped_one_by_one(seed):
    rng = np.random.default_rng(seed)
    views = []
    for count in (9, 0, 5):
        corners = rng.integers(0, 100, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(1, 28, (count, 2))]).tolist()
        views.append(instances(boxes, rng.integers(3, size=count).tolist(), scores=rng.random(count).tolist()))
        views[-1].gt_ignore = torch.from_numpy(rng.random(count) < 0.3)
    mosaic = Mosaic.draw(128, 16, lambda: (int(rng.integers(3)), [40, 40, 60, 60]), rng)

    expected = []
    for tile in mosaic.tiles:
        view, (left, top, right, bottom) = views[tile.view], tile.place
        dx, dy = left - tile.corner[0], top - tile.corner[1]
        for row, (x1, y1, x2, y2) in enumerate(view.gt_boxes.tensor.tolist()):
            box = [max(x1 + dx, left), max(y1 + dy, top), min(x2 + dx, right), min(y2 + dy, bottom)]
            if box[2] > box[0] and box[3] > box[1]:
                is_cut = 2 * (box[2] - box[0]) * (box[3] - box[1]) <= (x2 - x1) * (y2 - y1)
                expected.append([*box, view.gt_classes[row], view.scores[row], is_cut or view.gt_ignore[row]])
    labels = mosaic.labels(views)
    table = torch.column_stack([labels.gt_boxes.tensor, labels.gt_classes, labels.scores, labels.gt_ignore])
    assert table.tolist() == [[float(value) for value in row] for row in expected]
