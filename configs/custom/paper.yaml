# The paper's Faster R-CNN R50-FPN, which is also that of Detectron2's model zoo: for one or many GPUs.
_BASE_: base.yaml
