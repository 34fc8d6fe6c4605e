"""Any image classifier of Transformers or timm, from the hub or a folder. This imports PyTorch."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from fheaccel.api.legend import Pictures
from fheaccel.models import hub, imagenet
from fheaccel.models.imagenet import SIDE
from fheaccel.pipelines.photos import as_imagenet
from fheaccel.support.extras import require_packages

_SHORT_NAMES = {name: name for name in imagenet.REPOSITORIES} | {
    repository: name for name, repository in imagenet.REPOSITORIES.items()
}


class Classifier(NamedTuple):
    model: Any
    pictures: Pictures
    labels: list[str]


def is_classifier(name: str) -> bool:
    if name in _SHORT_NAMES or _is_timm(config := _config(name)):
        return True
    return any("ForImageClassification" in kind for kind in config.get("architectures") or ())


def load(name: str) -> Classifier:
    if name in _SHORT_NAMES:
        model = imagenet.load(_SHORT_NAMES[name])
        return Classifier(model, as_imagenet(SIDE), hub.labels(model))
    if is_timm := _is_timm(_config(name)):
        require_packages("timm", "timm")
    with hub.loading(name):
        return _from_timm(name) if is_timm else _from_transformers(name)


def pictures_of(name: str) -> Pictures:
    processor = hub.library().ImageProcessingMixin.get_image_processor_dict(name)[0]
    size = processor.get("crop_size") or processor.get("size") or SIDE
    usual = as_imagenet(min(size.values()) if isinstance(size, dict) else size)
    mean, deviation = (
        np.broadcast_to(processor.get("image_mean", usual.mean), 3),
        np.broadcast_to(processor.get("image_std", usual.deviation), 3),
    )
    if not processor.get("do_normalize", True):
        mean, deviation = np.zeros(3), np.ones(3)
    gain = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", 1) else 255
    return Pictures(usual.side, *(tuple((x / gain).tolist()) for x in (mean, deviation)))


def _config(name: str) -> dict[str, Any]:
    with hub.loading(name):
        return dict(hub.library().PretrainedConfig.get_config_dict(name)[0])


def _is_timm(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config


def _from_transformers(name: str) -> Classifier:
    model = hub.library().AutoModelForImageClassification.from_pretrained(name).float().eval()
    model.config.update({"output_hidden_states": False, "output_attentions": False})
    return Classifier(model, pictures_of(name), hub.labels(model))


def _from_timm(name: str) -> Classifier:
    import timm

    source = "local-dir" if os.path.isdir(name) else "hf-hub"
    model = timm.create_model(f"{source}:{name}", pretrained=True).eval()
    config = model.pretrained_cfg
    labels = config.get("label_names")
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        labels = map(timm.data.ImageNetInfo(subset).index_to_description, range(model.num_classes))
    pictures = Pictures(config["input_size"][-1], tuple(config["mean"]), tuple(config["std"]))
    return Classifier(model, pictures, list(map(str, labels or range(model.num_classes))))
