"""CIFAR-10 residual networks as ordinary PyTorch modules, and their weights."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fheaccel.pipelines.photos import as_imagenet, standardise
from fheaccel.support.errors import InputError

__all__ = [
    "CLASSES",
    "RESNET20_WEIGHTS",
    "load_weights",
    "normalise",
    "resnet8",
    "resnet20",
    "to_nchw",
]

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
RESNET20_WEIGHTS = Path(__file__).parent / "assets" / "resnet20-cifar10.safetensors"

_TINY_EPS = 1e-3  # Keras's BatchNorm default, which MLPerf Tiny was trained with


class _Block(nn.Module):
    """A basic block with the parameter-free shortcut of He et al. (2016, section 4.2)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.margin = (outputs - inputs) // 2

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        if self.margin:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.margin, self.margin))
        return F.relu(y + x)


class _TinyBlock(nn.Module):
    """MLPerf Tiny's block: biases, a 1 x 1 shortcut and TensorFlow's one-sided padding."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=int(stride == 1))
        self.bn1 = nn.BatchNorm2d(outputs, eps=_TINY_EPS)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(outputs, eps=_TINY_EPS)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        y = x
        if self.shortcut is not None:
            y, x = F.pad(x, (0, 1, 0, 1)), self.shortcut(x)
        y = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(y)))))
        return F.relu(y + x)


class ResNet(nn.Module):
    """A stem, three stages of 16, 32 and 64 channels, global pooling and a classifier."""

    def __init__(
        self, block: type[_Block | _TinyBlock], depth: int, *, bias: bool, eps: float
    ) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(*(block(outputs if i else inputs, outputs) for i in range(depth)))

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=bias)
        self.bn1 = nn.BatchNorm2d(16, eps=eps)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, len(CLASSES))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)))
        x = self.layer3(self.layer2(self.layer1(x)))
        logits: Tensor = self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def resnet20() -> ResNet:
    """ResNet-20 for CIFAR-10. Its input comes from `normalise`.

    Returns:
        The untrained module, in evaluation mode.
    """
    return ResNet(_Block, 3, bias=False, eps=1e-5).eval()


def resnet8() -> ResNet:
    """MLPerf Tiny's ResNet-8. Its input comes from `to_nchw`.

    Returns:
        The untrained module, in evaluation mode.
    """
    return ResNet(_TinyBlock, 1, bias=True, eps=_TINY_EPS).eval()


def to_nchw(images: NDArray[np.uint8], side: int = 32) -> NDArray[np.float32]:
    """Puts images in PyTorch's order of axes.

    Args:
        images: N x side x side x 3 bytes.
        side: The pixels along each side.

    Returns:
        N x 3 x side x side floats from 0 to 255.

    Raises:
        FheError: If the images have another shape or type.
    """
    images = np.asarray(images)
    if images.dtype != np.uint8 or images.shape[1:] != (side, side, 3):
        raise InputError(
            f"images must be uint8 of shape (N, {side}, {side}, 3), not {images.dtype} of shape "
            f"{images.shape}; read each with load_image and join them with numpy.stack"
        )
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), dtype=np.float32)


def normalise(images: NDArray[np.uint8], side: int = 32) -> NDArray[np.float32]:
    """As `to_nchw`, but standardised by channel, for ResNet-20 and ImageNet's networks.

    Args:
        images: N x side x side x 3 bytes.
        side: The pixels along each side.

    Returns:
        N x 3 x side x side floats.

    Raises:
        FheError: If the images have another shape or type.
    """
    return standardise(to_nchw(images, side).transpose(0, 2, 3, 1), as_imagenet(side))


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that a weights file holds: all but BatchNorm's step counters."""
    return _without_counters(model.state_dict())


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Loads a safetensors state dict into a model.

    Args:
        model: From `resnet20` or `resnet8`.
        path: Of the file, such as `RESNET20_WEIGHTS`.

    Returns:
        The model, in evaluation mode.

    Raises:
        FheError: If the file is missing, damaged, made for another network or would make the output
            NaN. The model is then left as it was.
    """
    if not os.path.isfile(path):
        raise InputError(f"there is no weights file at {path}; give a .safetensors file's path")
    try:
        tensors = _without_counters(load_file(path))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"cannot read {path} as safetensors ({error}); fetch it again if it is damaged, or "
            "convert a PyTorch checkpoint with safetensors.torch.save_file(state_dict, path)"
        ) from error
    _check_shapes(tensors, stored_state(model), path)
    for name, tensor in tensors.items():
        values = tensor.float()
        if not torch.isfinite(values).all() or (name.endswith("running_var") and values.min() < 0):
            raise InputError(
                f"{name} in {path} holds NaN, infinity or a negative variance; "
                "use weights from a training run that did not diverge"
            )
    model.load_state_dict(tensors, strict=False)
    return model.eval()


def _without_counters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}


def _check_shapes(
    found: dict[str, Tensor], wanted: dict[str, Tensor], path: str | os.PathLike[str]
) -> None:
    faults = {
        "missing": sorted(wanted.keys() - found.keys()),
        "unexpected": sorted(found.keys() - wanted.keys()),
        "of the wrong shape": [
            f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in found and found[name].shape != tensor.shape
        ],
    }
    summary = [
        f"{len(names)} {fault} (first: {names[0]})" for fault, names in faults.items() if names
    ]
    if summary:
        raise InputError(
            f"the tensors in {path} do not fit this model: {', '.join(summary)}; "
            "use a state dict saved from the same architecture"
        )
