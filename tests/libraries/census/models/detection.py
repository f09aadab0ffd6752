"""PaddleDetection. Its trainer calls `model(batch)`, and adds the epoch to the batch as a Python number."""

from functools import partial

import numpy as np

from census.case import SAMPLES, Model, images, sized

CLASSES, SIZE = 3, sized(64, 256)
WIDTHS = sized([16, 16, 16, 32, 32], [32, 64, 128, 256, 512])  # of the backbone
ANCHORS = [[6, 8], [10, 8], [12, 14], [16, 20], [22, 16], [24, 26], [30, 36], [40, 30], [44, 44]]
ANCHOR_MASKS = [[6, 7, 8], [3, 4, 5], [0, 1, 2]]


def _channels(layer):
    return [shape.channels for shape in layer.out_shape]


def pp_yoloe_plus():
    from ppdet import modeling as det

    backbone = det.CSPResNet([2, 2, 2, 2], WIDTHS, use_large_stem=True, use_alpha=True)
    neck = det.CustomCSPPAN(
        _channels(backbone), sized([32, 16, 16], [384, 192, 96]), act="swish", block_num=1, spp=True
    )
    assigners = {"static_assigner": det.ATSSAssigner(4, CLASSES), "assigner": det.TaskAlignedAssigner()}
    head = det.PPYOLOEHead(_channels(neck), CLASSES, static_assigner_epoch=30, nms=None, **assigners)
    return det.PPYOLOE(backbone, neck, head, post_process=None)


def picodet():
    from ppdet import modeling as det
    from ppdet.modeling.losses.varifocal_loss import VarifocalLoss

    backbone = det.LCNet(sized(0.25, 0.75))
    neck = det.LCPAN(_channels(backbone), sized(16, 96))
    head = det.PicoHeadV2(
        det.PicoFeat(sized(16, 96), sized(16, 96), share_cls_reg=True, use_se=True),
        num_classes=CLASSES,
        loss_class=VarifocalLoss(use_sigmoid=False),
        loss_dfl=det.DistributionFocalLoss(loss_weight=0.5),
        loss_bbox=det.GIoULoss(loss_weight=2.5),
        static_assigner=det.ATSSAssigner(4, CLASSES),
        assigner=det.TaskAlignedAssigner(),
        reg_max=7,
        feat_in_chan=sized(16, 96),
        cell_offset=0.5,
    )
    return det.PicoDet(backbone, neck, head)


def yolov3():
    from ppdet import modeling as det

    # YOLOv3FPN has fixed widths of up to 1024 channels, so this has the neck of the library's tiny YOLO.
    backbone = det.CSPResNet([2, 2, 2, 2], WIDTHS)
    neck = det.PPYOLOTinyFPN(_channels(backbone), sized([32, 16, 16], [160, 128, 96]))
    head = det.YOLOv3Head(_channels(neck), ANCHORS, ANCHOR_MASKS, CLASSES, det.YOLOv3Loss(CLASSES))
    return det.YOLOv3(backbone, neck, head, post_process=None)


def detr():
    from ppdet import modeling as det

    backbone = det.ResNet(18, return_idx=[sized(1, 3)], num_stages=sized(2, 4), lr_mult_list=[0.0, 0.1, 0.1, 0.1])
    sizes = {"hidden_dim": sized(32, 256), "nhead": sized(4, 8)}
    transformer = det.DETRTransformer(
        num_queries=sized(8, 100),
        backbone_num_channels=_channels(backbone)[-1],
        num_encoder_layers=2,
        num_decoder_layers=2,
        dim_feedforward=sized(64, 2048),
        dropout=0.0,
        **sizes,
    )
    weights = {"class": 1, "bbox": 5, "giou": 2, "no_object": 0.1}  # the default, but DETRLoss writes into it
    head = det.DETRHead(CLASSES, loss=det.DETRLoss(CLASSES, det.HungarianMatcher(), weights), **sizes)
    return det.DETR(backbone, transformer, head, post_process=None)


def _objects(rng):
    """For each image, boxes as centres and sizes between 0 and 1, and their classes."""
    counts = rng.integers(1, rng.integers(3, 8), SAMPLES)
    sizes = [rng.uniform(0.2, 0.6, (count, 2)) for count in counts]
    boxes = [np.hstack([rng.uniform(size / 2, 1 - size / 2), size]).astype("float32") for size in sizes]
    return boxes, [rng.integers(0, CLASSES, (count, 1)) for count in counts]


def _common(rng, epoch=0):
    return {
        "im_id": np.arange(SAMPLES)[:, None],
        "image": images(rng, SIZE),
        "im_shape": np.full((SAMPLES, 2), SIZE, "float32"),
        "scale_factor": np.ones((SAMPLES, 2), "float32"),
        "epoch_id": epoch,
    }


def _stacked(arrays, length):
    return np.stack([np.pad(array, [(0, length - len(array)), (0, 0)]) for array in arrays])


def padded_boxes(epoch, rng):
    """Corners in pixels, padded to the most that an image of this batch has."""
    boxes, classes = _objects(rng)
    most = max(map(len, boxes))
    corners = [np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2]) * SIZE for box in boxes]
    return _common(rng, epoch) | {
        "gt_class": _stacked(classes, most),
        "gt_bbox": _stacked(corners, most),
        "pad_gt_mask": _stacked([np.ones((len(box), 1), "float32") for box in boxes], most),
    }


def anchor_targets(rng):
    """The library's own batch transform makes a target for each level."""
    from ppdet.data.transform import Gt2YoloTarget

    (boxes, classes), batch = _objects(rng), _common(rng)
    boxes, classes = _stacked(boxes, 8), _stacked(classes, 8)[..., 0]
    samples = [{"image": i, "gt_bbox": b, "gt_class": c} for i, b, c in zip(batch["image"], boxes, classes)]
    samples = Gt2YoloTarget(ANCHORS, ANCHOR_MASKS, [32, 16, 8], CLASSES)(samples)
    return batch | {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def listed_boxes(rng):
    """Lists with an array for each image, and images of different widths that are padded to one."""
    (boxes, classes), batch = _objects(rng), _common(rng)
    mask = np.ones((SAMPLES, SIZE, SIZE), "float32")
    mask *= np.arange(SIZE) < rng.integers(SIZE // 2, SIZE + 1, (SAMPLES, 1, 1))
    return batch | {"image": batch["image"] * mask[:, None], "pad_mask": mask, "gt_bbox": boxes, "gt_class": classes}


def _model(name, make, batch, rate, norm_bias=0.0, **more):
    return Model(name, "PaddleDetection", "detection", make, batch, None, rate, norm_bias, **more)


MODELS = [
    # By the epoch, PP-YOLOE+ uses its task-aligned assigner and PicoDet its static one.
    _model("pp-yoloe-plus", pp_yoloe_plus, partial(padded_boxes, 30), 1e-2, 1.0),
    _model("picodet", picodet, partial(padded_boxes, 0), 1e-3, 1.0, least_variance=0.0),
    _model("yolov3", yolov3, anchor_targets, 1e-4, 3.0),
    _model("detr", detr, listed_boxes, 1e-3, 2.0),
]
