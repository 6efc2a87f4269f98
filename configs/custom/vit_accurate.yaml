# DINOv2-B on finer images, for a GPU or an hour on a CPU.
_BASE_: vit_small.yaml
MODEL:
  WEIGHTS: timm://vit_base_patch14_dinov2.lvd142m
  BACKBONE:
    BODY: vit_base_patch14_dinov2
INPUT:
  CACHE:
    MEGABYTES: 5000
    VIEW_SIZE: 512
TEST:
  CACHE_MEGABYTES: 2400
