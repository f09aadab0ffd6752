"""A user's script: FOLDER [UPDATE]. It fine-tunes a ResNet on FOLDER/images, and is killed after that update.

With `eager` for the update, plain Paddle trains it, and writes the weights to FOLDER/eager.npz.
"""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import paddle
import psutil
from paddle import nn
from paddle.vision import datasets, models, transforms
from parity import eager_step, weights_of

from autostrategy import auto

EPOCHS = 2


def prepared(folder):
    """The model, the optimizer and the loader."""
    paddle.seed(0)
    np.random.seed(0)
    random.seed(0)
    model = models.resnet18(num_classes=3)
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer._mean.set_value(0.1 * paddle.randn(layer._mean.shape))
            layer._variance.set_value(1 + paddle.rand(layer._mean.shape))
            layer.eval()
    # Not ToTensor: plain Paddle's workers free a batch of tensors while they send it.
    steps = [transforms.RandomCrop(64), transforms.RandomHorizontalFlip(), transforms.Transpose()]
    steps.append(transforms.Normalize([127.5] * 3, [127.5] * 3))
    images = datasets.DatasetFolder(str(folder / "images"), transform=transforms.Compose(steps))
    loader = paddle.io.DataLoader(images, batch_size=4, shuffle=True, num_workers=2)
    return model, paddle.optimizer.Momentum(0.001, parameters=model.parameters()), loader


class Kill(paddle.callbacks.Callback):
    def on_train_batch_end(self, step, logs=None):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        with open(folder / "processes", "a") as file:
            file.writelines(f"{each.pid} {each.create_time()}\n" for each in processes)
        if [str(self.model.updates)] == sys.argv[2:]:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    model, optimizer, loader = prepared(folder)
    if sys.argv[2:] == ["eager"]:
        for _ in range(EPOCHS):
            for images, labels in loader:
                eager_step(model, nn.CrossEntropyLoss(), optimizer, images.numpy(), labels.numpy())
        np.savez(folder / "eager.npz", **weights_of(model))
    else:
        engine = auto.Engine(model, nn.CrossEntropyLoss(), optimizer, strategy={"fused_passes": {"enable": True}})
        engine.fit(loader, epochs=EPOCHS, save_dir=folder / "saved", save_freq=9, save_steps=4, callbacks=Kill())
