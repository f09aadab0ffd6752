"""More of PaddleDetection: models that predict at every point of a feature map."""

import numpy as np
import paddle

from census.case import SAMPLES, Model, sized
from census.models.detection import CLASSES, SIZE, WIDTHS, _channels, _common, _objects

GRIDS = [8, 6, 4, 3, 2]  # SOLOv2's cells along a side, for each level
SCALES = [[1, 20], [16, 24], [20, 28], [24, 32], [28, 64]]  # of its objects at each level, in an image of 64 pixels
NARROW, WIDE = sized((16, 32), (128, 128))  # the widths of necks and heads


def _pyramid(width=NARROW):
    from ppdet import modeling as det

    backbone = det.CSPResNet([2, 2, 2, 2], WIDTHS)
    return backbone, det.FPN(_channels(backbone), width, [1 / 8, 1 / 16, 1 / 32], extra_stage=0)


def fcos():
    from ppdet import modeling as det

    towers = det.FCOSFeat(WIDE, 256, 1, "gn")  # the head takes no other width
    head = det.FCOSHead(CLASSES, towers, [8, 16, 32], fcos_loss=det.FCOSLoss(), nms=None)
    return det.FCOS(*_pyramid(WIDE), head, None)


def yolox():
    from ppdet import modeling as det

    backbone = det.CSPResNet([2, 2, 2, 2], WIDTHS)
    neck = det.YOLOCSPPAN(0.33, _channels(backbone))
    assigner = det.SimOTAAssigner(num_classes=CLASSES, use_vfl=False)
    head = det.YOLOXHead(
        CLASSES, in_channels=_channels(neck), feat_channels=NARROW, l1_epoch=0, assigner=assigner, nms=None
    )
    # Python's generator picks another image size at every second update.
    return det.YOLOX(backbone, neck, head, input_size=[SIZE, SIZE], size_range=sized([2, 4], [8, 8]), random_interval=2)


def retinanet():
    from ppdet import modeling as det
    from ppdet.modeling.proposal_generator.anchor_generator import RetinaAnchorGenerator

    anchors = RetinaAnchorGenerator(2, 2, strides=[8, 16, 32])
    losses = det.FocalLoss(), det.SmoothL1Loss(0.0)
    head = det.RetinaHead(
        CLASSES, det.FCOSFeat(NARROW, NARROW, 1, None), anchors, det.MaxIoUAssigner(0.5, 0.4), *losses, None
    )
    return det.RetinaNet(*_pyramid(), head)


def gfl_vfl():
    from ppdet import modeling as det
    from ppdet.modeling.losses.varifocal_loss import VarifocalLoss

    # GFLHead's own loss fails in eager Paddle 3, where it multiplies a float by a boolean tensor.
    head = det.OTAVFLHead(
        det.FCOSFeat(WIDE, WIDE, 1, "gn"),
        None,
        CLASSES,
        [8, 16, 32],
        loss_class=VarifocalLoss(),
        loss_dfl=det.DistributionFocalLoss(loss_weight=0.25),
        loss_bbox=det.GIoULoss(loss_weight=2.0),
        assigner=det.SimOTAAssigner(num_classes=CLASSES),
        reg_max=7,
        feat_in_chan=WIDE,
    )
    return det.GFL(*_pyramid(WIDE), head)


def solov2():
    from ppdet import modeling as det
    from ppdet.modeling.heads.solov2_head import SOLOv2MaskHead

    backbone = det.CSPResNet([2, 2, 2, 2], WIDTHS, return_idx=[0, 1, 2, 3])
    neck = det.FPN(_channels(backbone), WIDE)  # the head takes exactly five levels
    sizes = {"num_grids": GRIDS, "kernel_out_channels": WIDE}
    head = det.SOLOv2Head(CLASSES, WIDE, WIDE, 1, solov2_loss=det.SOLOv2Loss(), **sizes)
    return det.SOLOv2(backbone, head, SOLOv2MaskHead(WIDE, WIDE, WIDE, 0, 2), neck)


def centernet():
    from ppdet import modeling as det

    backbone = det.DLA(34)
    neck = det.CenterNetDLAFPN(_channels(backbone), dcn_v2=False)
    return det.CenterNet(
        backbone, neck, det.CenterNetHead(_channels(neck)[0], CLASSES, NARROW, regress_ltrb=False), None
    )


def listed_corners(rng):
    """Corners in pixels, in lists with an array for each image."""
    boxes, classes = _objects(rng)
    corners = [np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2]) * SIZE for box in boxes]
    return _common(rng) | {"gt_bbox": corners, "gt_class": [labels.astype("int32") for labels in classes]}


def _with_targets(transform, arguments, batch):
    """One of the library's own batch transforms turns each image's objects into dense targets."""
    from ppdet.data import transform as transforms

    objects = {key: batch.pop(key) for key in list(batch) if key.startswith("gt_") or key == "is_crowd"}
    samples = [
        {key: items[index] for key, items in objects.items()} | {"image": batch["image"][index]}
        for index in range(SAMPLES)
    ]
    samples = getattr(transforms, transform)(*arguments)(samples)
    return batch | {key: np.stack([sample[key] for sample in samples]) for key in samples[0] if key not in objects}


def point_targets(rng):
    return _with_targets("Gt2FCOSTarget", ([16, 28], 1.5, [8, 16, 32]), listed_corners(rng))


def instance_masks(rng):
    """Each object fills its box."""
    batch, pixels = listed_corners(rng), np.mgrid[:SIZE, :SIZE][::-1]
    corners = [boxes[..., None, None] for boxes in batch["gt_bbox"]]
    batch["gt_segm"] = [((box[:, :2] <= pixels) & (pixels < box[:, 2:])).all(1).astype("uint8") for box in corners]
    batch["is_crowd"] = batch["gt_poly"] = [None] * SAMPLES  # the transform only removes them
    batch = _with_targets("Gt2Solov2Target", (GRIDS, np.array(SCALES) * SIZE // 64), batch)
    # The transform numbers the cells through the whole batch, which would be wrong for a rank's share of it.
    return batch | {f"grid_order{level}": batch[f"grid_order{level}"] % side**2 for level, side in enumerate(GRIDS)}


def with_numbered_cells(model, batch):
    images_before = paddle.arange(len(batch["image"]), dtype="int32").unsqueeze(1)
    keys = {f"grid_order{level}": side**2 for level, side in enumerate(GRIDS)}
    return model(batch | {key: batch[key] + images_before * cells for key, cells in keys.items()})


def centre_targets(rng):
    from ppdet.data.transform import Gt2CenterNetTarget

    batch, transform = listed_corners(rng), Gt2CenterNetTarget(CLASSES, 4, 8)
    boxes, classes = batch.pop("gt_bbox"), batch.pop("gt_class")
    crop = {"center": np.full(2, SIZE / 2, "float32"), "scale": float(SIZE)}  # the whole image
    samples = [
        transform({"image": i, "gt_bbox": b, "gt_class": c} | crop) for i, b, c in zip(batch["image"], boxes, classes)
    ]
    return batch | {
        key: np.stack([sample[key] for sample in samples])
        for key in ("heatmap", "index", "index_mask", "size", "offset")
    }


def _model(name, make, batch, rate, norm_bias=0.0, make_loss=None):
    return Model(name, "PaddleDetection", "detection", make, batch, make_loss, rate, norm_bias)


MODELS = [
    _model("fcos", fcos, point_targets, 1e-3, 1.0),
    _model("yolox", yolox, listed_corners, 3e-3, 1.0),
    _model("retinanet", retinanet, listed_corners, 1e-3, 1.0),
    _model("gfl-vfl", gfl_vfl, listed_corners, 1e-3, 1.0),
    _model("solov2", solov2, instance_masks, 1e-3, 3.0, lambda: with_numbered_cells),
    _model("centernet", centernet, centre_targets, 1e-3, 3.0),
]
