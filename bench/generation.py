"""A language model's simulated next tokens against PyTorch's, on prompts that it has not seen."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import torch

import fheaccel as fa
from fheaccel.models import gpt


def _errors(
    program: fa.Program, decoder: gpt.Decoder, prompt: list[int], count: int
) -> list[tuple[bool, float]]:
    """For each step along PyTorch's own greedy text: whether it agrees, and its largest error."""
    tokens, evaluate, found = decoder.greedy(prompt, count), program.simulator(), []
    with torch.no_grad():
        exact = decoder.model(torch.tensor([prompt + tokens])).logits[0].numpy()
    for step, token in enumerate(tokens):
        position = len(prompt) + step - 1
        inputs = [[tokens[step - 1]], [position]] if step else [prompt]
        logits = evaluate(step, inputs) if step else evaluate(step, inputs)[position]
        errors = logits - exact[position]  # A softmax ignores what all of them share.
        found.append((logits.argmax() == token, float(np.abs(errors - errors.mean()).max())))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.generation", description=__doc__)
    parser.add_argument("prompts", type=Path, help="a text file with one to a line")
    parser.add_argument("--model", default=gpt.DEFAULT_MODEL)
    parser.add_argument("--context", type=int, default=gpt.USUAL_CONTEXT)
    parser.add_argument("--new-tokens", type=int, default=8)
    args = parser.parse_args()
    decoder, start = gpt.Decoder.load(args.model), time.perf_counter()
    program = fa.compile(decoder.model, decoder.calibration_batch(args.context))
    print(f"{program}\ncompiled in {time.perf_counter() - start:.0f} s", flush=True)
    steps, alarms = [], 0
    lines = [line for line in args.prompts.read_text().splitlines() if line.strip()]
    for line in lines:
        prompt = decoder.ids(line)[: args.context - args.new_tokens]
        try:
            steps += _errors(program, decoder, prompt, args.new_tokens)
        except fa.RangeError as error:
            alarms += 1
            print(f"{line!r}: {error}", flush=True)
    agrees, errors = np.array(steps).reshape(-1, 2).T
    print(
        f"{len(lines)} prompts, {alarms} alarms; PyTorch's token in {agrees.sum():.0f} of "
        f"{len(steps)} steps; logits, less their mean, within {errors.max(initial=0):.3g}"
    )


if __name__ == "__main__":
    try:
        main()
    except fa.FheError as error:
        sys.exit(f"error: {error}")
