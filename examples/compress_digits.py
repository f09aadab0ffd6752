"""Accuracy and size of a digit classifier: dense, with int8 QAT, and with half of its channels and rows pruned.

python examples/compress_digits.py [SEED]

The data are the 1,797 images that come with scikit-learn. Each accuracy is that of the exported files.
"""

import sys
import tempfile
from pathlib import Path

from autostrategy import auto

import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS, BATCH = 12, 64
SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 0


def half_of(layer):
    """Keep the half with the largest weights, from the end of the third epoch."""
    return {
        "shared_parameters": {"enabled": True, "method": "l1", "schedule_offset": 60},
        "different_groups": {"half": {"params": {"dense_ratio": 0.5}, "modules": [layer]}},
    }


STRATEGIES = {
    "dense": {},
    "int8": {"qat": {"enable": True}},
    "pruned": {"compression_training": {"channel_pruning": half_of("conv"), "row_pruning": half_of("hidden")}},
}


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2D(1, 32, 3, padding=1)
        self.hidden = nn.Linear(32 * 4 * 4, 256)
        self.scores = nn.Linear(256, 10)

    def forward(self, images):
        features = nn.functional.max_pool2d(nn.functional.relu(self.conv(images)), 2)
        return self.scores(nn.functional.relu(self.hidden(features.flatten(1))))


digits = load_digits()
images = (digits.images[:, None] / 16).astype("float32")
train_x, test_x, train_y, test_y = train_test_split(
    images, digits.target.astype("int64"), test_size=517, random_state=0, stratify=digits.target
)

results = {}
for name, strategy in STRATEGIES.items():
    paddle.seed(SEED)
    model = Classifier()
    optimizer = paddle.optimizer.AdamW(0.003, parameters=model.parameters())
    engine = auto.Engine(model, nn.CrossEntropyLoss(), optimizer, strategy=strategy)
    for start in EPOCHS * list(range(0, len(train_x), BATCH)):
        engine.step(train_x[start : start + BATCH], train_y[start : start + BATCH])
    with tempfile.TemporaryDirectory() as folder:
        engine.save(f"{folder}/model", training=False)
        scores = paddle.jit.load(f"{folder}/model")(paddle.to_tensor(test_x)).numpy()
        size = sum(Path(folder, name).stat().st_size for name in ("model.json", "model.pdiparams"))
    results[name] = 100 * (scores.argmax(1) == test_y).mean(), size

print(f"\n{'model':<8}{'accuracy':>10}{'bytes':>10}{'of dense':>10}")
for name, (accuracy, size) in results.items():
    print(f"{name:<8}{accuracy:>10.2f}{size:>10}{size / results['dense'][1]:>10.3f}")
