#!/usr/bin/env bash
# Makes an environment with npu_compat, the emulator and what the tests need. Running it again is quick.
#
#   scripts/setup.sh                  torch 2.13 and transformers 5, in .venv
#   scripts/setup.sh --example        the same, with only what examples/finetune.py needs
#   scripts/setup.sh --stack 2.10     torch 2.10 (or 2.8, 2.7) and transformers 4.57, in .venv-2.10; needs micromamba
#   scripts/setup.sh --stack aarch64  torch 2.6 and transformers 4.53, in .venv-aarch64; under qemu on an x86-64 machine
#
# VENV names another folder, and PYTHON another Python than python3.
set -euo pipefail
. "$(dirname "$0")/common.sh"

stack=$default_stack wanted=test
case "$*" in
  "" | "--stack $default_stack") ;;
  --example) wanted=example ;;
  "--stack 2.10" | "--stack 2.8" | "--stack 2.7") stack=$2 wanted=older-stacks ;;
  "--stack aarch64") stack=aarch64 wanted=aarch64 ;;
  *) die "takes --example, or --stack and one of $default_stack, 2.10, 2.8, 2.7 and aarch64; not '$*'" ;;
esac
[[ $(uname) == Linux ]] || die "the emulator runs only on Linux, like torch_npu. Use a Linux container, or WSL."
environment=$(environment_of "$stack")
python=$environment/bin/python

make_environment() {
  if [[ $wanted != older-stacks ]]; then
    make_venv "$environment"
    return
  fi
  command -v micromamba >/dev/null ||
    die "torch $stack and its torchvision come from conda-forge, which needs micromamba on PATH: see https://mamba.readthedocs.io"
  # The fusions read bytecode, so these stacks also cover the oldest and the newest Python.
  local -A pythons=([2.7]=3.11 [2.8]=3.10 [2.10]=3.13)
  local build="$stack.0=cpu_generic*"
  # The later builds of 2.7.1 use another pybind11 ABI than torch_npu's wheel.
  [[ $stack != 2.7 ]] || build="2.7.1=cpu_generic_py311_*_2"
  micromamba create --quiet --yes --prefix "$environment" --override-channels --channel conda-forge \
    "python=${pythons[$stack]}" "pip>=26" "pytorch=$build" "torchvision=*=cpu*"
}

install() {
  local options=(--quiet --disable-pip-version-check)
  # Most files are never imported, and Python compiles the others as it meets them.
  [[ -n ${PYTHONDONTWRITEBYTECODE:-} ]] || options+=(--no-compile)
  if [[ $stack == "$default_stack" ]] && "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    options+=(--constraint "$repository/requirements/constraints.txt")
  fi
  local said
  said=$("$python" -m pip install "${options[@]}" "$@" 2>&1) || die "pip could not install $*:"$'\n'"$said"
}

# Some libraries stay off the path, where they would displace a stand-in or change what other tests exercise.
# A folder's last name is that of its requirements file.
install_apart() {
  rm -rf "${environment:?}/$1"
  install --no-deps --target "$environment/$1" --requirement "$repository/requirements/${1##*/}.txt"
}

set_up_natively() {
  "$python" -m pip --version &>/dev/null || make_environment
  # On aarch64, PyPI's torch is a CPU build.
  [[ $stack != aarch64 ]] || install --no-deps --requirement "$repository/requirements/aarch64.txt"
  install --editable "$repository" numpy pyyaml setuptools
  # Before anything that depends on torch, or pip would choose a CUDA build.
  "$python" -m npu_compat emulator setup
  [[ $stack != aarch64 ]] || return 0
  local found
  found=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
  [[ $found == "$stack".* ]] || die "$environment has torch $found, not $stack. Name another folder in VENV."
  echo "Installing requirements/$wanted.txt"
  install --requirement "$repository/requirements/$wanted.txt"
  [[ $wanted != example ]] || return 0
  install --no-deps --requirement "$repository/requirements/no-deps.txt"
  case $stack in
    "$default_stack")
      install_apart megatron
      [[ $(uname -m) != x86_64 ]] || install_apart real-video/decoders
      ;;
    2.10) install_apart real-video/lerobot && install_apart popular ;;
    2.7) install_apart transformers-4.40 && install_apart transformers-4.46 ;;
  esac
}

stamp=$environment/.npu-compat-$wanted
inputs=$({ echo "$repository"; cat "$repository"/pyproject.toml "$repository"/requirements/*.txt; } | cksum)
if [[ -x $python && $(cat "$stamp" 2>/dev/null) == "$inputs" ]]; then
  "$python" -m npu_compat emulator setup >/dev/null  # The cache may have been cleared.
  exit
fi

echo "Setting up $environment"
if [[ $stack == aarch64 && $(uname -m) != aarch64 ]]; then
  . "$repository/scripts/aarch64.sh"
  set_up_under_qemu
else
  set_up_natively
fi
echo "$inputs" >"$stamp"
