#!/usr/bin/env bash
# Installs the committed code as a user would, once from a wheel and once from a git URL, each into a clean
# environment outside the checkout. Checks that no torch comes with it, that the selftest and the fine-tuning example
# run under emulation, and that uninstalling leaves Python as it was. Arguments go to the example.
set -euo pipefail
. "$(dirname "$0")/common.sh"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
export XDG_CACHE_HOME=$scratch/cache PIP_DISABLE_PIP_VERSION_CHECK=1
export HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}  # It would follow XDG_CACHE_HOME.
git clone --quiet "$repository" "$scratch/clone"
cd "$scratch"

quietly() {
  "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2; die "failed: $*"; }
}

# All that decides how this Python starts and what it can import.
state_of() {
  find "$1" -name __pycache__ -prune -o -print | sort
  "$1/bin/python" -c 'import sys; print(sys.path, sorted(sys.modules), len(sys.meta_path))'
}

check() {
  local environment=$scratch/$1 source=$2
  local pip=(quietly "$environment/bin/python" -m pip) command=$environment/bin/npu-compat
  shift 2
  echo "== $source"
  make_venv "$environment"
  state_of "$environment" >empty
  "${pip[@]}" install "$source"
  [[ $("$environment/bin/python" -m pip list --format=freeze | grep -vcE '^(pip|setuptools|npu.compat)==') == 0 ]] ||
    die "installing npu-compat brought in other packages"
  "$environment/bin/python" -c 'import npu_compat; print("installed alone:", npu_compat.__version__)'
  "${pip[@]}" uninstall --yes npu-compat
  state_of "$environment" | diff empty - || die "uninstalling left something behind"

  "${pip[@]}" install "$source"
  "$command" emulator setup
  "${pip[@]}" install --requirement clone/requirements/example.txt
  "$environment/bin/python" -m npu_compat.selftest --emulate
  "$command" run --emulate -- torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -- \
    clone/examples/finetune.py "$@"

  "${pip[@]}" uninstall --yes npu-compat
  [[ -z $(find "$environment" -ipath '*npu[-_]compat*' -o -name 'torch_npu*' -o -name 'sitecustomize*') ]] ||
    die "using npu-compat left something in the environment"
  "$environment/bin/python" -c 'import torch; print("uninstalled, and torch still imports:", torch.__version__)'
  rm -rf "$environment"
}

make_venv builder
quietly builder/bin/python -m pip wheel --no-deps --wheel-dir wheels ./clone
check from-wheel "$(echo "$scratch"/wheels/*.whl)" "$@"
check from-git "git+file://$scratch/clone" "$@"
echo "Both installs passed."
