"""What the default parameters and the shapes of matrix products make of a model's keys."""

import torch
from torch import nn

import fheaccel as fa
from fheaccel.api.compiling import from_graph
from fheaccel.frontend.modules import to_graph
from fheaccel.graph.ops import Linear
from fheaccel.models import images, resnet


def test_an_mlp_needs_150_mb_of_keys():
    torch.manual_seed(0)
    layers = nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    program = fa.compile(nn.Sequential(*layers), torch.randn(256, 30))
    assert program.params.secure and program.key_bytes <= 150e6


def test_resnet20_needs_600_mb_of_keys_and_folds_its_convolutions():
    model = resnet.load_weights(resnet.resnet20(), resnet.RESNET20_WEIGHTS)
    graph = to_graph(model, resnet.normalise(images.calibration_images()[:8]))
    assert from_graph(graph, batch=8).placement.samples == 4
    program = from_graph(graph)
    assert program.params.secure and program.key_bytes <= 600e6
    found = (step.node.operation for step in program.placement.steps)
    wide = [each for each in found if isinstance(each, Linear) and len(each.matrix.offsets) > 100]
    assert len(wide) == 18 and all(each.fold for each in wide)


def test_a_function_keeps_the_precise_bootstrap():
    program = fa.compile(lambda x: x.bootstrap(), [0.25])
    assert not program.params.bootstrap_sizes.recipe.is_lean
