"""PaddleSeg. Its trainer gives the model `batch["img"]`, and adds up a loss for each of the logits that come back."""

from functools import partial

import numpy as np
from paddle import nn
from paddle.nn import functional as F

from census.case import SAMPLES, Model, images, sized

CLASSES, IGNORED = 4, 255


def unet():
    from paddleseg.models import UNet

    return UNet(CLASSES)


def segformer():
    from paddleseg.models import SegFormer
    from paddleseg.models.backbones.mix_transformer import MixVisionTransformer

    sizes = {
        "embed_dims": sized([8, 16, 32, 32], [32, 64, 160, 256]),
        "num_heads": [2, 2, 4, 4],
        "depths": [2, 1, 2, 1],
    }
    model = SegFormer(CLASSES, MixVisionTransformer(qkv_bias=True, **sizes), sized(16, 256))
    model.dropout.p = 0.0  # no argument sets it
    return model


def _small_hrnet():
    from paddleseg.models.backbones.hrnet import HRNet

    sizes = {}
    for stage in range(1, 5):
        sizes[f"stage{stage}_num_modules"] = 1
        sizes[f"stage{stage}_num_blocks"] = [1] * stage
        sizes[f"stage{stage}_num_channels"] = sized([4, 8, 8, 16], [18, 36, 72, 144])[:stage]
    return HRNet(**sizes)


def hrnet():
    from paddleseg.models import FCN

    return FCN(CLASSES, _small_hrnet())


def _without_dropout(model):
    for layer in model.sublayers():
        if isinstance(layer, nn.Dropout | nn.Dropout2D):
            layer.p = 0.0  # no argument sets it
    return model


def ocrnet():
    from paddleseg.models import OCRNet

    return _without_dropout(OCRNet(CLASSES, _small_hrnet(), [0], *sized((16, 8), (128, 64))))


def emanet():
    from paddleseg.models import EMANet

    # The auxiliary head takes only 1024 channels.
    return _without_dropout(
        EMANet(CLASSES, _small_hrnet(), (0, 0), *sized((16, 16, 4), (128, 128, 64)), enable_auxiliary_loss=False)
    )


def labelled(height, width, rng):
    """Squares of one class, with a border of ignored pixels whose width differs from image to image."""
    label = np.kron(rng.integers(0, CLASSES, (SAMPLES, 4, 4)), np.ones((height // 4, width // 4), "int64"))
    # Both halves of the batch ignore as many, so that a rank's count of live pixels is the average one.
    widths = rng.integers(width // 2, width, (SAMPLES // 2, 1, 1))
    border = np.arange(width) >= np.concatenate([widths, widths[::-1]])
    return {"img": images(rng, height, width), "label": np.where(border, IGNORED, label), "trans_info": []}


def cross_entropy(model, batch):
    """The wheel's CrossEntropyLoss fails in eager Paddle 3, where it multiplies a float by an integer tensor."""
    losses = [
        F.cross_entropy(logits.transpose([0, 2, 3, 1]), batch["label"], ignore_index=IGNORED)
        for logits in model(batch["img"])
    ]
    return sum(losses)


def library_loss(name, **settings):
    from paddleseg.models import losses

    criterion = getattr(losses, name)(**settings)
    return lambda model, batch: sum(criterion(logits, batch["label"]) for logits in model(batch["img"]))


def _model(name, make, size, rate, norm_bias, make_loss=lambda: cross_entropy, **more):
    size = sized(size, (128, 128) if name == "unet" else (256, 256))
    return Model(name, "PaddleSeg", "segmentation", make, partial(labelled, *size), make_loss, rate, norm_bias, **more)


MODELS = [
    _model("unet", unet, (16, 32), 1e-3, 2.0),
    _model("segformer", segformer, (32, 32), 1e-2, 2.0),
    _model("hrnet", hrnet, (32, 32), 1e-1, 3.0, partial(library_loss, "DiceLoss"), least_variance=0.0),
    _model(
        "ocrnet",
        ocrnet,
        (32, 32),
        1e-2,
        3.0,
        partial(library_loss, "BootstrappedCrossEntropyLoss", min_K=128, loss_th=1.5),
    ),
    _model("emanet", emanet, (32, 32), 1e-2, 3.0, partial(library_loss, "LovaszSoftmaxLoss")),
]
