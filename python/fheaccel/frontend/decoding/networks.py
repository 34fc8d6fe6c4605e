"""A decoder's two networks, with what their client does and what they are calibrated on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fheaccel.frontend import evaluation, ir
from fheaccel.frontend.client_steps import ClientSteps
from fheaccel.frontend.decoding import first_token, slicing
from fheaccel.frontend.fusion import fuse
from fheaccel.frontend.traced import Traced
from fheaccel.graph import preparation as steps
from fheaccel.support.arrays import Array

_MOST_STEPS = 8192  # That calibration runs.


def decoder(
    network: ir.Network, client: ClientSteps, texts: list[Array], filler: Array
) -> tuple[Traced, Array]:
    """From an importer's network on unpadded ids. `texts` has the ids and the mask, and `filler`
    the ids that take the padding's place. With it, which texts are left out."""
    tokens, network = len(filler), _with_head_at_client(network, client)
    prompt, is_stray = first_token.balanced(_prompt(network, client, texts, filler), tokens)
    texts = prompt.batches
    one, own_client = slicing.sliced(network, client, tokens)
    # Each real token but the first, and the one after the last.
    rows, positions = np.nonzero(texts[1][:, :-1])
    chosen = texts[1][rows, positions + 1] == 0
    chosen[np.linspace(0, len(rows) - 1, _MOST_STEPS).astype(int)] = True
    rows, positions = rows[chosen], positions[chosen] + 1
    ids = np.where(texts[1], texts[0], filler)[rows, positions]
    batches = [x[:, None] for x in (ids, positions, rows)]
    return replace(prompt, step=_Step(fuse(one), own_client, batches, prompt=prompt)), is_stray


def _with_head_at_client(network: ir.Network, client: ClientSteps) -> ir.Network:
    """If its last matrix is a table that the client has anyway."""
    (output,) = network.outputs
    last = network.layers[output.layer]
    if not isinstance(head := last.operation, ir.Affine) or head.maps[1:] or head.constant.any():
        return network
    linear, tables = head.maps[0], (x.table for x in client.steps if isinstance(x, steps.Lookup))
    for table in tables if len(linear.mixers) == 1 else ():
        if np.array_equal(linear.mixers[0].weight[0], table):
            probe = np.random.default_rng(0).normal(size=(1, linear.columns)).astype(table.dtype)
            tied = ir.Output(last.inputs[0], (output.shape[0], table.shape[1]), table=table)
            if np.allclose(
                tied.result({tied.layer: probe}).ravel(), linear.apply(probe), atol=1e-3
            ):
                return replace(network, outputs=[tied]).pruned()
    return network


def _prompt(network: ir.Network, client: ClientSteps, texts: list[Array], filler: Array) -> Traced:
    """No token sees the padding, so any text may stand there. An ordinary one stays in range."""
    tokens, (ids, mask) = len(filler), range(2)
    own = ClientSteps(
        [
            replace(client.preparation([]).arguments[0], filler=0.0),
            steps.Argument(steps.ATTENTION_MASK, (tokens,), steps.MASK, 1.0, 0.0),
        ]
    )
    neighbours = (own.gathered(mask, np.arange(tokens - 1) + shift) for shift in (1, 0))
    gaps = own.add(steps.Elementwise(tuple(neighbours), "greater"))
    message = "a token follows padding; pad on the right, with tokenizer.padding_side = 'right'"
    zero = own.add(steps.Reduce((own.add(steps.Refuse((gaps,), message)),), "max", tokens - 1))
    real = own.add(steps.Elementwise((mask, zero), "greater"))
    filling = real, ids, own.add(steps.Constant(filler.astype(np.float64)))
    moved = own.extend(client, [own.add(steps.Elementwise(filling, "where"))])

    marked, caches = replace(network, layers=list(network.layers)), 0
    marks = marked.add(ir.Layer(ir.Input(real, False), (), (tokens,), "input"))
    for index, layer in enumerate(network.layers):
        if isinstance(operation := layer.operation, ir.Input):
            layer = replace(layer, operation=replace(operation, step=moved[operation.step]))
        elif isinstance(operation, ir.Contract):
            operation, caches = replace(operation, cache=caches), caches + 1
            layer = replace(layer, operation=operation, inputs=(*layer.inputs, marks))
        marked.layers[index] = layer
    order = [marks, *range(marks)]
    return Traced(fuse(marked.only(order)), own, texts, has_keywords=True)


@dataclass(frozen=True, kw_only=True)
class _Step(Traced):
    """Its third batch has the text that each token is from, which gives the caches."""

    prompt: Traced
    _latest: dict[int, dict[int, Array]] = field(default_factory=dict)

    def prepared(self, batches: Sequence[Array]) -> list[Array]:
        inputs = self.network.inputs
        sent = {i: x.step for i, x in inputs.items() if not isinstance(x, ir.State)}
        found = dict(
            zip(sent, self.client.preparation([*sent.values()]).run(batches[:2]), strict=True)
        )
        rows, positions = (x[:, 0].astype(int).tolist() for x in (batches[2], batches[1]))
        factors = {row: self._keys_and_values(row) for row in dict.fromkeys(rows)}
        for layer in self.network.layers:
            if isinstance(attend := layer.operation, ir.Attend):
                heads, tokens, features = attend.sizes
                caches = np.zeros((len(rows), *attend.sizes), self.network.dtype)
                for cache, row, position in zip(caches, rows, positions, strict=True):
                    right = factors[row][inputs[layer.inputs[2]].step]
                    if attend.mixes:
                        right = right.reshape(heads, features, tokens).swapaxes(1, 2)
                    cache[:, :position] = right.reshape(attend.sizes)[:, :position]
                found[layer.inputs[2]] = caches.reshape(len(rows), -1)
        return [found[index] for index in inputs]

    def _keys_and_values(self, row: int) -> dict[int, Array]:
        """The keys and values of all of a text. Calibration takes the texts in order."""
        if row not in self._latest:
            network, found = self.prompt.network, dict[int, Array]()

            def evaluate(index: int, operands: list[Array]) -> Array:
                layer = network.layers[index]
                if isinstance(layer.operation, ir.Contract) and layer.operation.cache is not None:
                    found[layer.operation.cache] = operands[1]
                return evaluation.result_of(layer, operands)

            evaluation.run(network, self.prompt.inputs(slice(row, row + 1)), evaluate)
            self._latest.clear()
            self._latest[row] = found
        return self._latest[row]
