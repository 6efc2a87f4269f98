"""The keys that this project adds to Detectron2's config, with the CST paper's values.

The comment behind a key, or on the lines above it, is its description in docs/config.md.
"""

import torch
from detectron2.config import CfgNode


def default_device() -> str:
    """Returns the MODEL.DEVICE of a config that states none. An Apple GPU is used only if `mps` is stated."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_cst_config(cfg: CfgNode) -> None:
    """Adds this project's keys, with the CST paper's values, to a Detectron2 config."""
    cfg.SEED = 0  # Decides the starting weights, the order of the images and the augmentation.
    cfg.TRACKERS = ()  # `mlflow`, `wandb` or both: the experiment trackers that get the run's figures.
    _add_model_keys(cfg)
    _add_self_training_keys(cfg)
    _add_dataset_keys(cfg)
    _add_input_keys(cfg)
    _add_solver_keys(cfg)
    _add_test_keys(cfg)


def _add_model_keys(cfg: CfgNode) -> None:
    cfg.MODEL.DEVICE = default_device()  # `cuda` if there is a CUDA GPU, and otherwise `cpu`. `mps` must be stated.
    cfg.MODEL.META_ARCHITECTURE = "CycleSelfTraining"  # The model that holds the teachers and students.
    cfg.MODEL.DETECTOR = "FasterRCNN"  # Each student and teacher; or `GFL`, `TOOD`, `CascadeRCNN` or `LightGFL`.
    # Two teachers' boxes are fused in pairs that overlap each other most, in place of by weighted boxes fusion.
    cfg.MODEL.FUSE_IN_PAIRS = False

    backbone = cfg.MODEL.BACKBONE
    backbone.BODY = "resnet"  # For `build_pyramid`: the ResNet of `MODEL.RESNETS`, or a timm model such as `hrnet_w32`.
    # For `build_pyramid`: `fpn` ends in a pooled level, `fpn_p7` in two convolved ones; or `hrfpn`.
    backbone.NECK = "fpn"
    backbone.HRFPN_ROUNDS_UP = True  # When `hrfpn` halves a map of odd size. mmdetection rounds down.
    # For `build_pyramid`: train the scale and shift of the frozen batch norms, outside the frozen stages.
    backbone.TRAIN_NORM_AFFINE = False
    # For `build_frozen_vit`: timm's weights for the ResNet-18 beside the ViT, named as in `MODEL.WEIGHTS`.
    backbone.DETAIL_WEIGHTS = ""
    # On an x86 CPU without bf16, a frozen transformer multiplies in eight bits wherever `TEST.AMP` or, for cached
    # views, `SOLVER.AMP.ENABLED` asks for 16.
    backbone.EIGHT_BITS = False

    cfg.MODEL.PROPOSAL_GENERATOR.NAME = "SampledRPN"  # An RPN that computes its losses at the sampled anchors.
    cfg.MODEL.RPN.BEST_ANCHOR_IOU = 0.0  # The IoU that an object's best anchor needs to be positive.
    # With `mmdetection`, an object's best anchor is chosen among those within `RPN.BOUNDARY_THRESH`, and learns that
    # object even if it overlaps another one more.
    cfg.MODEL.RPN.MATCHING = "detectron2"
    cfg.MODEL.ROI_HEADS.NAME = "WeightedROIHeads"  # ROI heads whose class loss takes a weight for each box.
    cfg.MODEL.ROI_HEADS.FOCAL_GAMMA = 1.5  # The γ of the focal loss; 0 gives cross-entropy.
    cfg.MODEL.ROI_BOX_CASCADE_HEAD.HYBRID = False  # HTC: mask heads learn from refined boxes, and from each other.
    cfg.MODEL.ROI_BOX_HEAD.NAME = "FastRCNNConvFCHead"  # The usual box head. Detectron2 names none.
    cfg.MODEL.ROI_BOX_HEAD.NUM_FC = 2  # Its fully connected layers.
    cfg.MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION = 7  # The side of the grid that each box is pooled to.
    cfg.MODEL.ROI_MASK_HEAD.NUM_CONV = 4  # The convolutions of the mask head.

    dense = cfg.MODEL.DENSE = CfgNode()  # One-stage detectors take their classes and lowest score from ROI_HEADS.
    dense.IN_FEATURES = ["p3", "p4", "p5", "p6"]  # The levels of a one-stage detector.
    dense.NUM_CONVS = 4  # In each of GFL's two towers. TOOD's one tower has two more.
    dense.DEFORMABLE_CONVS = 2  # At the start of TOOD's tower.
    dense.ATSS_SHARE = 0.33  # The share of the steps before TOOD turns to its own assignment.
    dense.TOPK_PER_LEVEL = 1000  # The most candidates that a level gives to NMS.
    dense.NMS_THRESH = 0.6  # The IoU of NMS.
    # Whether NMS compares boxes that are clipped to the image, which mmdetection's TOOD does not. Detections are
    # clipped either way.
    dense.CLIP_BEFORE_NMS = True
    dense.REFINE = False  # For `LightGFL` on `build_frozen_vit`: take a second look at the sides of each box.


def _add_self_training_keys(cfg: CfgNode) -> None:
    semi = cfg.SEMISUPNET = CfgNode()
    semi.PAIRS = 2  # Teacher–student pairs. One pair without DCR is Unbiased Teacher.
    semi.CYCLE = True  # Each teacher labels for the other pair's student; otherwise for its own.
    semi.BBOX_THRESHOLD = 0.7  # τ, the score that makes a box a pseudo-label.
    semi.UNSUP_LOSS_WEIGHT = 4.0  # α. At 0 the burn-in never ends, which is supervised training.
    semi.BURN_UP_STEP = 2000  # The steps of the burn-in, on labelled images alone.
    semi.EMA_KEEP_RATE = 0.9996  # The share of its weights that a teacher keeps at an update.
    semi.TEACHER_UPDATE_ITER = 1  # The steps between those updates.
    semi.NORMALIZER = "pooled"  # How the class loss is averaged. `separate` is Equation 6 as printed.
    semi.AVERAGE_IN_BURN_IN = False  # Start the EMA in the burn-in. Otherwise a teacher copies its student there.
    semi.UNSURE_THRESHOLD = 1.0  # A box between this score and τ is trained neither as object nor as background.
    semi.CLASS_QUOTA = 0.0  # Above 0: the most pseudo-labels of a class, as a share of its boxes per labelled image.
    semi.REGRESS_PSEUDO_BOXES = False  # Train box regression on pseudo-labels too.
    semi.CONTROL = False  # Also train the control, `supervised`: the same pairs, without the unlabelled images.
    # With `INPUT.CACHE`: the zoom of each view in which a teacher votes. All views but the first are mirrored, and each
    # second is also turned, as far as `INPUT.RANDOM_FLIP` and `INPUT.CACHE.TURN_PROB` allow.
    semi.VOTE_ZOOMS = (1.0,)

    semi.CORNERS = CfgNode()
    # A SAM 2 model, such as `facebook/sam2.1-hiera-tiny`, for `--corners`. With `INPUT.CACHE`, naming one also moves
    # the pseudo-boxes towards its masks, where that helps.
    semi.CORNERS.MODEL = ""
    semi.CORNERS.SIZE = 448  # The side of the square that it sees.

    semi.DCR = CfgNode()
    semi.DCR.ENABLED = True  # Weight each pseudo-box by its consistency.
    semi.DCR.MEASURE = "l1"  # `l1` is Equation 4, and `js` is Equation 5.
    semi.DCR.JS_POWER = 2.0  # The β of Equation 5.
    semi.DCR.PARTNER = "other_teacher"  # Whom a teacher is compared with; or `own_student` or `other_student`.


def _add_dataset_keys(cfg: CfgNode) -> None:
    # False splits `TRAIN` by `DATALOADER.SUP_PERCENT`. True takes the next two keys.
    cfg.DATASETS.CROSS_DATASET = False
    cfg.DATASETS.TRAIN_LABEL = ()  # The labelled sets: names in Detectron2's catalogue, or paths to labels.
    cfg.DATASETS.TRAIN_UNLABEL = ()  # The unlabelled sets.
    cfg.DATASETS.MODEL_LABELED = ()  # Sets that are trained on like the labelled ones, but counted apart.
    cfg.DATALOADER.LABELED_SHARE = 0.0  # Beside `MODEL_LABELED`, labelled images are repeated up to this share.
    cfg.DATALOADER.SUP_PERCENT = 100.0  # The percentage of `DATASETS.TRAIN` that keeps its labels.
    cfg.DATALOADER.RANDOM_DATA_SEED = 0  # Which split of that size is taken.
    # The file of published splits. An empty path draws a split from `RANDOM_DATA_SEED`.
    cfg.DATALOADER.RANDOM_DATA_SEED_PATH = "coco/COCO_supervision.txt"


def _add_input_keys(cfg: CfgNode) -> None:
    cfg.INPUT.ZOOM = (1.0, 1.0)  # A wider range gives each view of a student its own zoom, crop and flip.
    cfg.INPUT.BLEND_PROB = 0.0  # The chance that an unlabelled strong view is the mean of two images (mixup).
    cfg.INPUT.PASTED_OBJECTS = 0  # The most labelled objects that are pasted on each unlabelled strong view.
    cfg.INPUT.WEAK_LABELED_VIEW = True  # Without it, a labelled image is seen once, in its strong view.

    affine = cfg.INPUT.AFFINE = CfgNode()
    affine.PROB = 0.0  # The chance of a random shift, scale and rotation, before an image's views are made.
    affine.SHIFT = 0.0625  # The largest shift, as a share of each side.
    affine.SCALE = (0.9, 1.1)  # The range of the scale.
    affine.DEGREES = 15.0  # The largest rotation, either way.

    cache = cfg.INPUT.CACHE = CfgNode()
    # Above 0, training uses mosaics of views that the frozen part has encoded once, and keeps at most this much of them
    # over all processes. It is lowered to fit the free memory, and excludes masks, mixup and copy-paste.
    cache.MEGABYTES = 0
    cache.VIEW_SIZE = 384  # The side of a square view, in pixels.
    cache.FIRST_VIEWS = 64  # The images whose views are encoded before the first step.
    cache.VIEWS_PER_STEP = 0.5  # Further images at each step. In a full cache, their views replace the oldest.
    cache.UNLABELED_VIEWS = 1  # The views of each unlabelled image, which share its pseudo-labels.
    # The chance that a view gets random quarter turns. `cst-d2 train` sets 0 if a flip or turn changes a class.
    cache.TURN_PROB = 0.0

    tiles = cfg.INPUT.TILES = CfgNode()
    # The side of a large image's tiles, in its own pixels. 0 sees every image whole, and -1 chooses for each image,
    # between `LEARNED` and the whole of it.
    tiles.SIZE = -1
    # The long side of a usual training image or tile, which `cst-d2 train` sets. At 0, the choice is always the whole
    # image.
    tiles.LEARNED = 0
    tiles.OBJECT_SIZES = (0.05, 0.1)  # The tenth percentile and the median of √area there, as parts of that side.

    strong = cfg.INPUT.STRONG = CfgNode()
    strong.JITTER = (0.4, 0.4, 0.4, 0.1)  # The strong view's changes of brightness, contrast, saturation and hue.
    strong.JITTER_PROB = 0.8  # The chance of those changes.
    strong.GRAY_PROB = 0.2  # The chance that the view turns grey.
    strong.BLUR_SIGMA = (0.1, 2.0)  # The range of the Gaussian blur, in pixels.
    strong.BLUR_PROB = 0.5  # The chance of that blur.
    strong.MOTION_BLUR_PROB = 0.0  # The chance of a blur along a line of 3 to 7 pixels.
    strong.MEDIAN_BLUR_PROB = 0.0  # The chance of a median blur over 3 or 5 pixels.
    # For each erased patch: its chance, its least and most area, and its least and most aspect ratio.
    strong.ERASINGS = [[0.7, 0.05, 0.2, 0.3, 3.3], [0.5, 0.02, 0.2, 0.1, 6.0], [0.3, 0.02, 0.2, 0.05, 8.0]]
    strong.UNIFORM_RATIOS = False  # Draw those ratios uniformly, as Unbiased Teacher did, and not log-uniformly.
    strong.SWAP_RED_AND_BLUE = False  # Take red for blue in the colour changes, as Unbiased Teacher does.


def _add_solver_keys(cfg: CfgNode) -> None:
    cfg.SOLVER.IMG_PER_BATCH_LABEL = 32  # The labelled images of an update, over all devices.
    cfg.SOLVER.IMG_PER_BATCH_UNLABEL = 32  # The unlabelled images of an update, over all devices.
    cfg.SOLVER.IMG_PER_PASS = 4  # The most images of either kind on a device at once: a micro-batch.
    cfg.SOLVER.COMPILE = False  # Run the backbone and heads through `torch.compile` in training steps.
    # A length in epochs of the labelled images. It sets `MAX_ITER` where that is 0, and validates at least every epoch.
    cfg.SOLVER.EPOCHS = 0
    cfg.SOLVER.EPOCH_STEPS = ()  # With `EPOCHS`, in place of `STEPS`: the epochs after which the rate is cut.
    cfg.SOLVER.OPTIMIZER = "sgd"  # Or `adamw` or `muon`.
    cfg.SOLVER.BACKBONE_LR_FACTOR = 1.0  # Multiplies the learning rate of the pretrained stages.
    cfg.SOLVER.AMP.ENABLED = True  # Mixed precision. It takes effect only where the hardware has 16-bit arithmetic.
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = "full_model"  # Clips the norm of one student's whole gradient.
    cfg.SOLVER.MAX_SKIPPED_STEPS = 30  # This many non-finite steps in a row end the run.
    cfg.SOLVER.LOG_PERIOD = 20  # The steps between lines of the log.
    cfg.SOLVER.PROBE_PERIOD = 1000  # The steps between measurements of how teachers and students differ; 0 for none.


def _add_test_keys(cfg: CfgNode) -> None:
    # The most memory on each process for validation images that the frozen part has encoded. It is lowered to fit the
    # free memory.
    cfg.TEST.CACHE_MEGABYTES = 0
    cfg.TEST.AMP = False  # In validation and prediction, the frozen part computes in 16 bits where it can.
    cfg.TEST.FUSION_IOU = 0.6  # The two teachers' boxes are fused where they overlap by more.
    cfg.TEST.CROWDED_SCORE = 0.0  # Above 0, validation raises the caps on images with many detections of this score.
    cfg.TEST.RESULT = "last"  # The checkpoint that `results.json` describes: `last` or `best`.
