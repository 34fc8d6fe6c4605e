#!/usr/bin/env bash
# Usage: tools/wheels.sh [PYTHON ...]
# Builds a manylinux wheel for each interpreter into dist/, and tries it outside the checkout.
# A wheel needs the glibc that built it, so for older systems run this in a manylinux container.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export FHEACCEL_CUDA=${FHEACCEL_CUDA:-1} FHEACCEL_CUDA_ARCHS=${FHEACCEL_CUDA_ARCHS:-all}
mkdir -p dist

for python in "${@:-python3}"; do
  rm -rf "${work:?}"/*
  "$python" -m venv "$work/venv"
  (
    source "$work/venv/bin/activate"
    pip install -q auditwheel build patchelf
    # By way of the source archive, so that nothing stale in build/ gets in.
    python -m build --outdir "$work/plain" . >"$work/log" 2>&1 || { cat "$work/log" && exit 1; }
    auditwheel repair --wheel-dir "$work/repaired" "$work"/plain/*.whl
    auditwheel show "$work"/repaired/*.whl
    pip install -q "$work"/repaired/*.whl
    cd "$work"
    fheaccel info
    python "$root/examples/1_arithmetic.py"
    mv "$work"/repaired/*.whl "$root/dist"
  )
done
