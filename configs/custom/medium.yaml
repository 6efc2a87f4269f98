# ResNet-50 with a neck and heads of half the paper's width: for one GPU.
_BASE_: base.yaml
MODEL:
  WEIGHTS: timm://resnet50.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    STRIDE_IN_1X1: False
  FPN:
    OUT_CHANNELS: 128
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256
  ROI_BOX_HEAD:
    FC_DIM: 512
  ROI_MASK_HEAD:
    CONV_DIM: 128
INPUT:
  FORMAT: RGB
