"""Holds a random module to PyTorch."""

from fheaccel.api.compiling import MOST_SLOTS, from_graph
from fheaccel.frontend.modules import to_graph
from tests.properties import encoders, layers
from tests.properties.running import Outcome, bench_for, share_of


def check_module(seed, device="cpu", group=None):
    kind = encoders if seed % 4 == 2 else layers
    network, batch = kind.generate(seed)
    with bench_for(seed, device, group, f"t0 of shape {tuple(batch.shape)}\n{network}") as bench:
        params, count = (
            kind.params(bench.rng, network, bench.is_roomy),
            bench.rng.choice([1, 1, 2, 4]),
        )
        graph = to_graph(network, batch, params.slots if params else MOST_SLOTS)
        program = from_graph(graph, params, count, bench.ranks)
        expected = [y[:count].detach().numpy() for y in network(batch)]
        stated = kind.stated_errors(network, batch, program, count)
        shares = [
            share_of(*each, "the result")
            for found in bench.serve(program, [batch[:count]])
            for each in zip(found if expected[1:] else [found], expected, stated, strict=True)
        ]
    name = "transformer" if kind is encoders else "module"
    return Outcome(name + " with bootstraps" * bool(program.bootstraps), share=max(shares))
