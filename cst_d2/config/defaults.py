"""The keys that this project adds to Detectron2's config, with the CST paper's values."""

import torch
from detectron2.config import CfgNode


def default_device() -> str:
    """Returns the MODEL.DEVICE of a config that states none. An Apple GPU is used only if `mps` is stated."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_cst_config(cfg: CfgNode) -> None:
    """Adds this project's keys, with the CST paper's values, to a Detectron2 config. docs/config.md explains them."""
    cfg.SEED = 0
    cfg.TRACKERS = ()  # "mlflow", "wandb" or both
    _add_model_keys(cfg)
    _add_self_training_keys(cfg)
    _add_dataset_keys(cfg)
    _add_input_keys(cfg)
    _add_solver_keys(cfg)
    _add_test_keys(cfg)


def _add_model_keys(cfg: CfgNode) -> None:
    cfg.MODEL.DEVICE = default_device()
    cfg.MODEL.META_ARCHITECTURE = "CycleSelfTraining"
    cfg.MODEL.DETECTOR = "FasterRCNN"  # what each student and teacher is; or GFL, TOOD, CascadeRCNN or LightGFL

    backbone = cfg.MODEL.BACKBONE  # the first four keys are for the NAME build_pyramid
    backbone.BODY = "resnet"  # as MODEL.RESNETS describes it; or a timm model, such as hrnet_w32 or convnext_tiny
    backbone.NECK = "fpn"  # which ends in a pooled level; fpn_p7 ends in two convolved ones; or hrfpn
    backbone.HRFPN_ROUNDS_UP = True  # when it halves a map of odd size; mmdetection's rounds down
    backbone.TRAIN_NORM_AFFINE = False  # scale and shift of the frozen batch norms train, outside the frozen stages
    backbone.DETAIL_WEIGHTS = ""  # for the NAME build_frozen_vit: a ResNet-18 of timm's, loaded beside MODEL.WEIGHTS

    cfg.MODEL.PROPOSAL_GENERATOR.NAME = "SampledRPN"
    cfg.MODEL.RPN.BEST_ANCHOR_IOU = 0.0  # the IoU that an object's best anchor needs to be positive
    cfg.MODEL.RPN.MATCHING = "detectron2"  # or "mmdetection": whose rules match the anchors to the objects
    cfg.MODEL.ROI_HEADS.NAME = "WeightedROIHeads"
    cfg.MODEL.ROI_HEADS.FOCAL_GAMMA = 1.5  # 0 gives cross-entropy
    cfg.MODEL.ROI_BOX_CASCADE_HEAD.HYBRID = False  # HTC: mask heads learn from refined boxes, and from each other
    cfg.MODEL.ROI_BOX_HEAD.update(NAME="FastRCNNConvFCHead", NUM_FC=2, POOLER_RESOLUTION=7)  # Detectron2 names none
    cfg.MODEL.ROI_MASK_HEAD.NUM_CONV = 4

    dense = cfg.MODEL.DENSE = CfgNode()  # GFL and TOOD, which take their classes and score floor from ROI_HEADS
    dense.IN_FEATURES = ["p3", "p4", "p5", "p6"]
    dense.NUM_CONVS = 4  # in each of GFL's two towers; TOOD's one tower has two more
    dense.DEFORMABLE_CONVS = 2  # at the start of TOOD's tower
    dense.ATSS_SHARE = 0.33  # of the steps, before TOOD turns to its own assignment
    dense.TOPK_PER_LEVEL = 1000
    dense.NMS_THRESH = 0.6
    dense.CLIP_BEFORE_NMS = True  # mmdetection's TOOD compares its boxes unclipped
    dense.REFINE = False  # LightGFL on the frozen ViT: a second look at the sides of each box


def _add_self_training_keys(cfg: CfgNode) -> None:
    semi = cfg.SEMISUPNET = CfgNode()
    semi.PAIRS = 2  # teacher-student pairs; one is Unbiased Teacher
    semi.CYCLE = True  # each teacher labels for the other pair's student
    semi.BBOX_THRESHOLD = 0.7  # τ
    semi.UNSUP_LOSS_WEIGHT = 4.0  # α; at 0 the burn-in never ends, which is supervised training
    semi.BURN_UP_STEP = 2000
    semi.EMA_KEEP_RATE = 0.9996
    semi.TEACHER_UPDATE_ITER = 1
    semi.NORMALIZER = "pooled"  # "separate" is Equation 6 as printed
    semi.AVERAGE_IN_BURN_IN = False  # otherwise a teacher is a copy of its student until the burn-in ends
    semi.UNSURE_THRESHOLD = 1.0  # a box between this score and τ is trained neither as object nor as background
    semi.CLASS_QUOTA = 0.0  # above 0: the most pseudo-labels of a class, as a share of its boxes per labelled image
    semi.REGRESS_PSEUDO_BOXES = False
    semi.CONTROL = False  # also train the network `supervised`: the same pairs, without the unlabelled images
    semi.VOTE_ZOOMS = (1.0,)  # with INPUT.CACHE: one for each view of an image in which a teacher votes

    semi.CORNERS = CfgNode()  # with INPUT.CACHE, and for `predict --corners`
    semi.CORNERS.MODEL = ""  # a SAM 2 model, towards whose masks the pseudo-boxes are moved where that helps
    semi.CORNERS.SIZE = 448  # the side of the square that it sees

    semi.DCR = CfgNode()
    semi.DCR.ENABLED = True
    semi.DCR.MEASURE = "l1"
    semi.DCR.JS_POWER = 2.0  # β
    semi.DCR.PARTNER = "other_teacher"  # whom a teacher is compared with (Table 6)


def _add_dataset_keys(cfg: CfgNode) -> None:
    cfg.DATASETS.CROSS_DATASET = False  # False: split TRAIN. True: take TRAIN_LABEL and TRAIN_UNLABEL
    cfg.DATASETS.TRAIN_LABEL = ()
    cfg.DATASETS.TRAIN_UNLABEL = ()
    cfg.DATASETS.MODEL_LABELED = ()  # trained on like the labelled images, but counted apart
    cfg.DATALOADER.LABELED_SHARE = 0.0  # beside MODEL_LABELED, labelled images are repeated up to this share
    cfg.DATALOADER.SUP_PERCENT = 100.0
    cfg.DATALOADER.RANDOM_DATA_SEED = 0
    cfg.DATALOADER.RANDOM_DATA_SEED_PATH = "coco/COCO_supervision.txt"  # "" draws a split from the seed


def _add_input_keys(cfg: CfgNode) -> None:
    cfg.INPUT.ZOOM = (1.0, 1.0)  # a wider range gives each view of a student its own zoom, crop and flip
    cfg.INPUT.BLEND_PROB = 0.0  # the chance that an unlabelled strong view is the mean of two images (mixup)
    cfg.INPUT.PASTED_OBJECTS = 0  # labelled objects pasted on each unlabelled strong view, at most
    cfg.INPUT.WEAK_LABELED_VIEW = True  # without it, a labelled image is seen once, in its strong view

    affine = cfg.INPUT.AFFINE = CfgNode()  # before an image's views are made
    affine.PROB = 0.0
    affine.SHIFT = 0.0625  # at most, as a share of each side
    affine.SCALE = (0.9, 1.1)
    affine.DEGREES = 15.0  # at most, either way

    cache = cfg.INPUT.CACHE = CfgNode()  # of views that the frozen part has encoded, for mosaics to train on
    cache.MEGABYTES = 0  # at most, over all processes; 0 encodes new views at every step
    cache.VIEW_SIZE = 384  # the side of a square view, in pixels
    cache.FIRST_VIEWS = 64  # the images whose views are encoded before the first step
    cache.VIEWS_PER_STEP = 0.5  # further images at each step; in a full cache, their views replace the oldest
    cache.UNLABELED_VIEWS = 1  # the views of each unlabelled image, which share its pseudo-labels
    cache.TURN_PROB = 0.0  # the chance that a view gets random quarter turns

    tiles = cfg.INPUT.TILES = CfgNode()  # of large images; sizes are in the image's own pixels
    tiles.SIZE = -1  # a tile's side; 0 for no tiles; -1 chooses for each image, between LEARNED and the whole of it
    tiles.LEARNED = 0  # the long side of a usual training image or tile; at 0, every image is seen whole
    tiles.OBJECT_SIZES = (0.05, 0.1)  # the tenth percentile and the median of √area there, as parts of that side

    strong = cfg.INPUT.STRONG = CfgNode()
    strong.JITTER = (0.4, 0.4, 0.4, 0.1)  # brightness, contrast, saturation, hue
    strong.JITTER_PROB = 0.8
    strong.GRAY_PROB = 0.2
    strong.BLUR_SIGMA = (0.1, 2.0)
    strong.BLUR_PROB = 0.5
    strong.MOTION_BLUR_PROB = 0.0  # along a line of 3 to 7 pixels
    strong.MEDIAN_BLUR_PROB = 0.0  # over 3 or 5 pixels
    # Each: probability, least and most area, least and most aspect ratio.
    strong.ERASINGS = [[0.7, 0.05, 0.2, 0.3, 3.3], [0.5, 0.02, 0.2, 0.1, 6.0], [0.3, 0.02, 0.2, 0.05, 8.0]]
    strong.UNIFORM_RATIOS = False  # erasings draw aspect ratios uniformly, not log-uniformly, as torchvision once did
    strong.SWAP_RED_AND_BLUE = False  # in the colour changes, as Unbiased Teacher does by taking BGR pixels for RGB


def _add_solver_keys(cfg: CfgNode) -> None:
    cfg.SOLVER.IMG_PER_BATCH_LABEL = 32  # per update, over all devices
    cfg.SOLVER.IMG_PER_BATCH_UNLABEL = 32
    cfg.SOLVER.IMG_PER_PASS = 4  # most labelled, and most unlabelled, images on a device at once
    cfg.SOLVER.COMPILE = False  # torch.compile for the backbone and heads, in training steps
    cfg.SOLVER.EPOCHS = 0  # of the labelled images; sets MAX_ITER where that is 0, and scores at least every epoch
    cfg.SOLVER.EPOCH_STEPS = ()  # with EPOCHS, in place of STEPS: the epochs after which the learning rate is cut
    cfg.SOLVER.OPTIMIZER = "sgd"
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0  # for the pretrained stages
    cfg.SOLVER.AMP.ENABLED = True  # takes effect only where the hardware has 16-bit arithmetic
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = "full_model"  # the norm of one student's whole gradient
    cfg.SOLVER.MAX_SKIPPED_STEPS = 30  # this many non-finite steps in a row end the run
    cfg.SOLVER.LOG_PERIOD = 20
    cfg.SOLVER.PROBE_PERIOD = 1000  # steps between measurements of how far teachers and students differ; 0 for none


def _add_test_keys(cfg: CfgNode) -> None:
    cfg.TEST.CACHE_MEGABYTES = 0  # on each process, for validation images that the frozen part has encoded
    cfg.TEST.AMP = False  # the frozen part computes in 16 bits where the hardware has them
    cfg.TEST.FUSION_IOU = 0.6
    cfg.TEST.CROWDED_SCORE = 0.0  # above 0: validation raises the caps on images with many detections of this score
    cfg.TEST.RESULT = "last"  # the checkpoint that results.json describes: "last" or "best"
