"""The detectors, laid out as in Detectron2.

`detector` is the interface through which training and inference use every detector, and `meta_arch` has the detectors
themselves. The paper's is `meta_arch.faster_rcnn`, made of `proposal_generator.rpn` and `roi_heads.roi_heads`.
The model that holds two teachers and two students is `cst_d2.semisup.cycle.CycleSelfTraining`.

In the shapes that the docstrings give, N counts images, K classes, C channels, G target boxes, M anchors or cells,
P proposals, S sampled boxes of one image, and R the boxes of all images. A box is x1, y1, x2, y2 in pixels.
"""
