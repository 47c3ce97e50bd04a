#!/usr/bin/env bash
# Sets up what is needed, then runs the tests: on two emulated cards, except those that need no torch.
# Other arguments go to pytest.
#
#   scripts/test.sh                   all but the slow tests, on torch 2.13 and transformers 5
#   scripts/test.sh --slow            those: frameworks, recipes, pretrained models, the selftest and the docs' examples
#   scripts/test.sh --stack 2.10      the quick tests that need torch, on torch 2.10 (or 2.8, 2.7) and transformers 4.57
#   scripts/test.sh --stack aarch64   a few of those, on aarch64 with torch 2.6 and transformers 4.53
#   scripts/test.sh -n 0 tests/video  one folder, in one process
set -euo pipefail
. "$(dirname "$0")/common.sh"

stack=$default_stack slow="slow or frameworks or pretrained"
chosen="not (torch_free or $slow)"
case "${1:-}" in
  --slow) chosen=$slow && shift ;;
  --stack) stack=${2:-} && shift $(($# > 1 ? 2 : 1)) ;;
  --stack=*) stack=${1#*=} && shift ;;
esac

"$repository/scripts/setup.sh" --stack "$stack"
environment=$(environment_of "$stack")
[[ $PWD/ == "$repository"/* ]] || cd "$repository"
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

on_cards=("$environment/bin/npu-compat" run --emulate -- python -m pytest -n 2)
if [[ $stack == aarch64 ]]; then
  # Under qemu, each Python takes most of a minute to import torch. These run unless the arguments name other tests.
  few="tests/catalog/test_states.py tests/test_older_torch.py tests/integrations/transformers/test_releases.py"
  on_cards+=(-n 0 --timeout=2400 -o "testpaths=$few tests/patches/distributed/test_distributed.py")
fi
[[ $stack == "$default_stack" && $chosen != "$slow" ]] || exec "${on_cards[@]}" -m "$chosen" "$@"

plain=0 emulated=0 no_tests=5
"$environment/bin/python" -m pytest -n 2 "$@" || plain=$?
"${on_cards[@]}" -m "$chosen" "$@" || emulated=$?
# The arguments may choose tests of only one kind.
exit $((plain == no_tests ? emulated : emulated == no_tests ? plain : plain | emulated))
