#!/usr/bin/env bash
# Sets up what is needed, then runs examples/finetune.py on two emulated cards. Arguments go to that script.
set -euo pipefail
. "$(dirname "$0")/common.sh"

"$repository/scripts/setup.sh" --example
cores=$(nproc)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > 1 ? cores / 2 : 1))}
exec "$(environment_of "$default_stack")/bin/npu-compat" run --emulate=2 -- \
  torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -- "$repository/examples/finetune.py" "$@"
