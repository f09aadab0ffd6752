"""Train a small PP-YOLOE+ to find drawn shapes, score its averaged weights, and export them.

python -m paddle.distributed.launch --nproc_per_node 2 train.py strategy.yaml
"""

import argparse
from pathlib import Path

from autostrategy import auto

import numpy as np
import paddle
from PIL import Image, ImageDraw
from ppdet import modeling
from ppdet.metrics.map_utils import DetectionMAP
from ppdet.modeling.layers import MultiClassNMS

SHAPES = ["rectangle", "ellipse"]
SIZE = 64  # of an image's side, in pixels
MOST = 3  # shapes in an image


def draw(seed):
    """An image with its shapes' corners and classes, in MOST rows of which the mask marks the real ones."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (SIZE, SIZE))
    boxes, classes, mask = np.zeros((MOST, 4), "float32"), np.zeros((MOST, 1), "int64"), np.zeros((MOST, 1), "float32")
    for row in range(rng.integers(1, MOST + 1)):
        sides, kind = rng.uniform(14, 30, 2), rng.integers(len(SHAPES))
        corner, colour = rng.uniform(0, SIZE - sides), tuple(rng.integers(64, 256, 3))
        boxes[row], classes[row], mask[row] = [*corner, *(corner + sides)], kind, 1
        getattr(ImageDraw.Draw(image), SHAPES[kind])(boxes[row].tolist(), colour)
    pixels = np.asarray(image, "float32").transpose(2, 0, 1) / 255
    return {"image": pixels, "gt_bbox": boxes, "gt_class": classes, "pad_gt_mask": mask}


def collate(samples):
    """The head picks its assigner by `epoch_id`. That of the first epochs suits a short run from random weights."""
    batch = {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}
    return batch | {"scale_factor": np.ones((len(samples), 2), "float32"), "epoch_id": 0}


def build_model():
    paddle.seed(0)
    backbone = modeling.CSPResNet([2, 2, 2, 2], [16, 16, 32, 32, 32], use_large_stem=True, use_alpha=True)
    neck = modeling.CustomCSPPAN([32, 32, 32], [32, 32, 32], act="swish", block_num=1)
    head = modeling.PPYOLOEHead(
        [32, 32, 32],
        len(SHAPES),
        static_assigner=modeling.ATSSAssigner(4, len(SHAPES)),
        assigner=modeling.TaskAlignedAssigner(),
        nms=MultiClassNMS(score_threshold=0.05, keep_top_k=10),
    )
    return modeling.PPYOLOE(backbone, neck, head, post_process=None)


def build_optimizer(model):
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    return paddle.optimizer.Momentum(0.05, 0.9, parameters=model.parameters(), grad_clip=clip)


@paddle.no_grad()
def mean_average_precision(model, samples):
    model.eval()
    found = model({key: paddle.to_tensor(value) for key, value in collate(samples).items()})
    metric = DetectionMAP(len(SHAPES), catid2name=dict(enumerate(SHAPES)))
    for sample, rows in zip(samples, np.split(found["bbox"].numpy(), found["bbox_num"].numpy().cumsum())):
        real = sample["pad_gt_mask"][:, 0] == 1
        metric.update(rows[:, 2:], rows[:, 1], rows[:, 0], sample["gt_bbox"][real], sample["gt_class"][real, 0])
    metric.accumulate()
    return metric.get_map()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategy", help="a YAML file")
    parser.add_argument("--output", type=Path, default="output/detector", help="training resumes from this folder")
    parser.add_argument("--images", type=int, default=1600, help="how many to draw for training")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    args = parser.parse_args()

    model = build_model()
    engine = auto.Engine(model, optimizer=build_optimizer(model), strategy=auto.Strategy(args.strategy))
    engine.fit(
        [draw(seed) for seed in range(args.images)],
        collate_fn=collate,
        batch_size=args.batch_size,
        epochs=args.epochs,
        save_dir=args.output / "checkpoints",
        keep=1,
    )

    unseen = [draw(args.images + seed) for seed in range(64)]
    with engine.ema_weights():
        engine.export(args.output / "detector.pdparams")
        with engine.whole_weights():
            print(f"mAP at an overlap of 0.5: {mean_average_precision(model, unseen):.3f}")


if __name__ == "__main__":
    main()
