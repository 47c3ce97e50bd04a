#!/usr/bin/env bash
# Sets up what is needed, then runs the tests: on two emulated cards, except those that need no torch.
# Other arguments go to pytest.
#
#   scripts/test.sh                   all but the slow tests, on torch 2.13 and transformers 5
#   scripts/test.sh --slow            those: frameworks, recipes, pretrained models, the selftest and the docs' examples
#   scripts/test.sh --stack 2.10      the quick single-process tests, on torch 2.10 (or 2.8, 2.7) and transformers 4.57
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
[[ $stack == "$default_stack" ]] || exec "${on_cards[@]}" -m "$chosen and not ranks" "$@"
[[ $chosen != "$slow" ]] || exec "${on_cards[@]}" -m "$chosen" "$@"

plain=0 emulated=0 no_tests=5
"$environment/bin/python" -m pytest -n 2 "$@" || plain=$?
"${on_cards[@]}" -m "$chosen" "$@" || emulated=$?
# The arguments may choose tests of only one kind.
exit $((plain == no_tests ? emulated : emulated == no_tests ? plain : plain | emulated))
