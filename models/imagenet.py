"""ResNet-18 and ResNet-50 for ImageNet, from the Hugging Face hub. Loading one imports PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fheaccel.models import hub, images

SIDE = 224
REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "microsoft/resnet-50"}

# From timm's names for ResNet-18's tensors to transformers', in this order.
_RENAMINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"^fc": "classifier.1",
}
_MOSAICS = {7: 8, 4: 4, 2: 4, 1: 8}  # How many, by the tiles along a side.


def load(name: str) -> Any:
    """One of REPOSITORIES, as a `transformers.ResNetForImageClassification`."""
    library = hub.library()
    repository = REPOSITORIES[name]
    with hub.loading(repository):
        if name == "resnet18":
            return _resnet18(library, repository).eval()
        return library.ResNetForImageClassification.from_pretrained(repository).eval()


def calibration_images(side: int = SIDE) -> NDArray[np.uint8]:
    """The sample photo, and mosaics of the small calibration images: N x side x side x 3."""
    tiles, random = images.calibration_images(), np.random.RandomState(0)
    found = [images.load_image(images.SAMPLE_PHOTO, side)]
    for across, count in _MOSAICS.items():
        for chosen in np.resize(random.permutation(len(tiles)), (count, across, across)):
            mosaic = Image.fromarray(np.vstack([np.hstack(list(tiles[row])) for row in chosen]))
            found.append(np.asarray(mosaic.resize((side, side), Image.Resampling.BICUBIC)))
    return np.stack(found)


def _resnet18(library: Any, repository: str) -> Any:
    """timm's own module compiles too, but would bring torchvision into the dependencies."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    def renamed(key: str) -> str:
        for pattern, replacement in _RENAMINGS.items():
            key = re.sub(pattern, replacement, key)
        return key

    config = library.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = library.ResNetForImageClassification(config)
    state = load_file(hf_hub_download(repository, "model.safetensors"))
    model.load_state_dict({renamed(key): tensor for key, tensor in state.items()})
    return model
