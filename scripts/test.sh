#!/usr/bin/env bash
# Sets up what is needed, then runs the tests on two emulated cards. Other arguments go to pytest.
#
#   scripts/test.sh                   the whole suite, on torch 2.13 and transformers 5
#   scripts/test.sh --stack 2.10      the single-process tests, on torch 2.10 (or 2.8, 2.7) and transformers 4.57
#   scripts/test.sh -n 0 tests/video  one folder, in one process
set -euo pipefail
. "$(dirname "$0")/common.sh"

stack=$default_stack options=(-n 2)
case "${1:-}" in
  --stack) stack=${2:-} && shift $(($# > 1 ? 2 : 1)) ;;
  --stack=*) stack=${1#*=} && shift ;;
esac
[[ $stack == "$default_stack" ]] || options+=(-m "not (ranks or frameworks or pretrained)")

"$repository/scripts/setup.sh" --stack "$stack"
environment=$(environment_of "$stack")
[[ $PWD/ == "$repository"/* ]] || cd "$repository"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec "$environment/bin/npu-compat" run --emulate -- python -m pytest "${options[@]}" "$@"
