"""What a program would cost on an accelerator, with neither keys nor arithmetic."""

import numpy as np

import fheaccel as fa

program = fa.compile(lambda x: (x * x.rotate(1) + x) ** 4, np.linspace(-1, 1, 4096))
projections = [fa.accel.project(program, chip) for chip in ("cinnamon-4", "reed-1024x64")]
for projection in projections:
    print(projection, end="\n\n")
assert all(0 < projection.seconds < 0.01 for projection in projections)
