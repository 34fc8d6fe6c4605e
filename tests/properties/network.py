"""A PyTorch module that is built step by step."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Step:
    kind: str  # Which rule gives its error.
    source: str  # Of a layer or a function.
    inputs: tuple


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.functions, self.layers, self.outputs = [], [], nn.ModuleList(), []

    def add(self, step, function):
        self.steps.append(step)
        self.functions.append(len(self.layers) if isinstance(function, nn.Module) else function)
        if isinstance(function, nn.Module):
            self.layers.append(function)

    def function(self, index):
        function = self.functions[index]
        return self.layers[function] if isinstance(function, int) else function

    def tensors(self, x, nudges=None):
        """The input and each step's result, to which its nudge is added."""
        tensors = [x + nudges[0] if nudges else x]
        for index, step in enumerate(self.steps):
            y = self.function(index)(*(tensors[i] for i in step.inputs))
            tensors.append(y + nudges[index + 1] if nudges else y)
        return tensors

    def forward(self, x):
        tensors = self.tensors(x)
        return tuple(tensors[i] for i in self.outputs)

    def __str__(self):
        lines = (f"t{i} = {s.source} of {s.inputs}" for i, s in enumerate(self.steps, 1))
        return "\n".join([*lines, f"return {self.outputs}"])
