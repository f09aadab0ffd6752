"""PaddleClas. Its trainer passes `[images, labels]`. The wheel has no losses, so this is its recipes' smoothed one."""

import copy
import importlib
import importlib.util
import sys
from functools import partial

from paddle import nn
from paddle.nn import functional as F

from census.case import SAMPLES, Model, images, sized

CLASSES = 10


def _module(name):
    # The package's __init__ loads its inference tools and faiss, so it is registered without being run.
    if "paddleclas" not in sys.modules:
        spec = importlib.util.find_spec("paddleclas")
        sys.modules["paddleclas"] = importlib.util.module_from_spec(spec)
        sys.path.extend(spec.submodule_search_locations)  # some of its modules import `ppcls` by that name
        importlib.import_module("paddleclas.ppcls.utils.logger").init_logger()
    return importlib.import_module(f"paddleclas.ppcls.arch.backbone.{name}")


def backbone(module, name, **settings):
    layer = getattr(_module(module), name)
    return layer(class_num=CLASSES, **copy.deepcopy(settings))  # PP-HGNet changes a list that it is given


def levit():
    stem = _module("model_zoo.levit").b16(sized(16, 128), nn.Hardswish)
    sizes = {"embed_dim": [16, 32], "key_dim": [8, 8], "depth": [1, 1], "num_heads": [2, 4]}
    sizes = sized(sizes, {"embed_dim": [128, 256], "key_dim": [16, 16], "depth": [4, 4], "num_heads": [4, 8]})
    down = sized(["Subsample", 8, 2, 2, 2, 2], ["Subsample", 16, 8, 4, 2, 2])
    ratios = {"attn_ratio": [2, 2], "mlp_ratio": [2, 2], "down_ops": [down]}
    # Distillation needs a teacher for its second head.
    return _module("model_zoo.levit").LeViT(
        sized(64, 224), 16, 3, CLASSES, hybrid_backbone=stem, distillation=False, **sizes | ratios
    )


def labelled(size, rng):
    return [images(rng, sized(size, 224)), rng.integers(0, CLASSES, SAMPLES)]


def compute_loss(model, batch):
    target = F.label_smooth(F.one_hot(batch[1], CLASSES), epsilon=0.1)
    return F.cross_entropy(model(batch[0]), target, soft_label=True)


def _model(name, module, layer, size=32, rate=0.01, norm_bias=0.0, **settings):
    make = partial(backbone, module, layer, **settings)
    return Model(
        name,
        "PaddleClas",
        "classification",
        make,
        partial(labelled, size),
        lambda: compute_loss,
        rate,
        norm_bias,
    )


_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4, "qkv_bias": True}
_SWIN = {"img_size": 32, "patch_size": 2, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
_CSWIN = {"image_size": 64, "embed_dim": 8, "depths": [1, 1, 1, 1], "splits": [1, 2, 2, 2], "num_heads": [2, 2, 4, 4]}
_VIT |= sized({}, {"img_size": 224, "patch_size": 16, "embed_dim": 384, "depth": 6, "num_heads": 6})
_SWIN |= sized({}, {"img_size": 224, "patch_size": 4, "embed_dim": 96, "num_heads": [3, 6], "window_size": 7})
_CSWIN |= sized({}, {"image_size": 224, "embed_dim": 64, "depths": [1, 2, 4, 1], "splits": [1, 2, 7, 7]})
_HGNET = {
    "stem_channels": sized([8, 8, 16], [48, 48, 96]),
    "stage_config": {
        "stage1": sized([16, 8, 16, 1, False], [96, 96, 224, 1, False]),
        "stage2": sized([16, 8, 32, 2, True], [224, 128, 448, 1, True]),
    },
    "layer_num": sized(2, 5),
    "class_expand": sized(32, 2048),
}

MODELS = [
    _model("vit", "model_zoo.vision_transformer", "VisionTransformer", **_VIT),
    _model("swin", "legendary_models.swin_transformer", "SwinTransformer", drop_path_rate=0.0, **_SWIN),
    _model(
        "convnext",
        "model_zoo.convnext",
        "ConvNeXt",
        depths=[1, 1, 2, 1],
        dims=sized([8, 16, 32, 32], [96, 192, 384, 768]),
        layer_scale_init_value=0.5,
    ),
    _model(
        "pp-lcnet",
        "legendary_models.pp_lcnet",
        "PPLCNet",
        64,
        1e-3,
        1.0,
        scale=sized(0.25, 1.0),
        dropout_prob=0.0,
        class_expand=sized(32, 1280),
    ),
    _model("pp-hgnet", "legendary_models.pp_hgnet", "PPHGNet", 32, 1e-2, 2.0, **_HGNET),
    _model(
        "repvgg",
        "model_zoo.repvgg",
        "RepVGG",
        64,
        1e-3,
        2.0,
        num_blocks=sized([1, 2, 2, 1], [2, 4, 14, 1]),
        width_multiplier=sized([0.125] * 4, [0.75, 0.75, 0.75, 2.5]),
    ),
    _model(
        "mobilenet-v3",
        "legendary_models.mobilenet_v3",
        sized("MobileNetV3_small_x0_35", "MobileNetV3_large_x1_0"),
        64,
        1e-3,
        2.0,
        dropout_prob=0.0,
    ),
    Model("levit", "PaddleClas", "classification", levit, partial(labelled, 64), lambda: compute_loss, 1e-2, 3.5),
    _model("cswin", "model_zoo.cswin_transformer", "CSwinTransformer", 64, **_CSWIN),
]
