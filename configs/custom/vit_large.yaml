# DINOv2-B under a detector of twice the width, for a GPU with 16 GB or more.
_BASE_: vit_medium.yaml
MODEL:
  WEIGHTS: timm://vit_base_patch14_dinov2.lvd142m
  BACKBONE:
    BODY: vit_base_patch14_dinov2
  FPN:
    OUT_CHANNELS: 128
INPUT:
  CACHE:
    MEGABYTES: 8000
    VIEW_SIZE: 768
