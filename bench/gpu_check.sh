#!/usr/bin/env bash
# Checks the CUDA back end on a real GPU, in stages that are each stopped before 9 minutes.
#
#   bench/gpu_check.sh [STAGE ...]      by default all of them, in this order:
#
#   build                               into build/gpu_check, with no network
#   compare                             CUDA against Python integers and the CPU
#   memcheck racecheck synccheck initcheck      the kernel tests under compute-sanitizer
#   nccl                                several ranks, on all the GPUs or sharing the only one
#   bench                               python -m bench --device cuda, but for the last stage's part
#   choices                             graphs, tensor cores, streamed keys and more, on and off
#   chips                               the chips' kernel dataflows, timed beside the default ones
#
# PYTHON names the interpreter, which must have the build, run and test requirements already.
# Logs go to OUT, by default build/gpu_check/logs.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

all_stages=(build compare memcheck racecheck synccheck initcheck nccl bench choices chips)
python=${PYTHON:-python3}
site=$PWD/build/gpu_check/site
logs=${OUT:-build/gpu_check/logs}
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}

fail() {
  echo "gpu_check: $*" >&2
  exit 1
}

# The commands of a stage share its time.
limited() { timeout --verbose --kill-after=5 $((SECONDS < 520 ? 520 - SECONDS : 1)) "$@"; }

# Without this the tests would fall back to the virtual GPU, or skip, and pass.
require_gpu() {
  [[ -d $site/fheaccel ]] || fail "run the build stage first"
  "$python" - <<'PYTHON'
import sys
from fheaccel._native import cuda_status

status = cuda_status()
if problem := status.problem or status.devices[0].problem:
    sys.exit(f"gpu_check: no usable GPU: {problem}")
print("cuda:0 is", status.devices[0].name)
PYTHON
}

require_nccl() {
  limited "$python" - <<'PYTHON'
import sys
from fheaccel import FheError
from fheaccel._native import cuda_status
from fheaccel.core import nccl

gpus = len(cuda_status().devices)
print("GPUs:", gpus, flush=True)
try:
    print("NCCL:", nccl.version_text(), flush=True)
    if gpus == 1:
        nccl.allow_sharing()
        print("The ranks share one GPU, so their times say nothing about scaling.")
except FheError as error:
    sys.exit(f"gpu_check: {error}")
PYTHON
}

run_stage() {
  [[ $1 == build ]] || require_gpu
  case $1 in
    build)
      FHEACCEL_CUDA=1 limited "$python" -m pip install --no-build-isolation --no-deps --no-index \
        --upgrade --target "$site" .
      ;;
    compare) limited "$python" -m pytest -m "" --durations=5 tests/test_cuda*.py ;;
    nccl)
      require_nccl
      FHEACCEL_TEST_DEVICE=cuda limited "$python" -m pytest -m "" tests/test_ranks.py
      limited "$python" -m bench.scaling --device cuda
      ;;
    bench) limited "$python" -m bench --device cuda kernels operations bootstrap resnet20 ;;
    choices) limited "$python" -m bench.gpu ;;
    chips) limited "$python" -m bench --device cuda chips ;;
    *)
      command -v compute-sanitizer || fail "put the CUDA toolkit's compute-sanitizer on PATH"
      FHEACCEL_TEST_DEVICE=cuda limited compute-sanitizer --tool "$1" --error-exitcode 1 \
        "$python" -m pytest -q tests/test_kernels.py tests/test_chip_kernels.py \
        -k "cuda or (chip and (integers or substitute or rescaling))"
      # Both of the conversion's kernels, and the encoder's.
      limited compute-sanitizer --tool "$1" --error-exitcode 1 \
        "$python" -m pytest -q tests/test_cuda.py -k "every_width or encoding"
      ;;
  esac
}

(($#)) || set -- "${all_stages[@]}"
for stage; do
  [[ " ${all_stages[*]} " == *" $stage "* ]] || fail "no stage '$stage'; choose from ${all_stages[*]}"
done

# One failure does not hide the later stages' results: time on a GPU is scarce.
mkdir -p "$logs"
failed=()
for stage; do
  SECONDS=0
  set +e
  (set -e; run_stage "$stage") 2>&1 | tee "$logs/$stage.log"
  status=$?
  set -e
  ((status == 0)) && result=passed || result=FAILED
  echo "gpu_check: $stage $result in $SECONDS s"
  ((status == 0)) || failed+=("$stage")
  [[ $stage$result != buildFAILED ]] || break
done
((${#failed[@]} == 0)) || fail "failed: ${failed[*]}; see $logs"
