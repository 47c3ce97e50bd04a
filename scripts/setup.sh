#!/usr/bin/env bash
# Makes an environment with npu_compat, the emulator and what the tests need. Running it again is quick.
#
#   scripts/setup.sh                  torch 2.13 and transformers 5, in .venv
#   scripts/setup.sh --example        the same, with only what examples/finetune.py needs
#   scripts/setup.sh --stack 2.10     torch 2.10 (or 2.8, 2.7) and transformers 4.57, in .venv-2.10; needs micromamba
#
# VENV names another folder, and PYTHON another Python than python3.
set -euo pipefail
. "$(dirname "$0")/common.sh"

stack=$default_stack wanted=test
case "$*" in
  "" | "--stack $default_stack") ;;
  --example) wanted=example ;;
  "--stack 2.10" | "--stack 2.8" | "--stack 2.7") stack=$2 wanted=older-stacks ;;
  *) die "takes --example, or --stack and one of $default_stack, 2.10, 2.8 and 2.7; not '$*'" ;;
esac
[[ $(uname) == Linux ]] || die "the emulator runs only on Linux, like torch_npu. Use a Linux container, or WSL."
environment=$(environment_of "$stack")
python=$environment/bin/python

make_environment() {
  if [[ $stack == "$default_stack" ]]; then
    make_venv "$environment"
    return
  fi
  command -v micromamba >/dev/null ||
    die "torch $stack and its torchvision come from conda-forge, which needs micromamba on PATH: see https://mamba.readthedocs.io"
  local build="$stack.0=cpu_generic*"
  # The later builds of 2.7.1 use another pybind11 ABI than torch_npu's wheel.
  [[ $stack != 2.7 ]] || build="2.7.1=cpu_generic_py311_*_2"
  micromamba create --quiet --yes --prefix "$environment" --override-channels --channel conda-forge \
    python=3.11 pip "pytorch=$build" "torchvision=*=cpu*"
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

stamp=$environment/.npu-compat-$wanted
inputs=$({ echo "$repository"; cat "$repository"/pyproject.toml "$repository"/requirements/*.txt; } | cksum)
if [[ -x $python && $(cat "$stamp" 2>/dev/null) == "$inputs" ]]; then
  "$python" -m npu_compat emulator setup >/dev/null  # The cache may have been cleared.
  exit
fi

echo "Setting up $environment"
"$python" -m pip --version &>/dev/null || make_environment
install --editable "$repository" numpy pyyaml setuptools
# Before anything that depends on torch, or pip would choose a CUDA build.
"$python" -m npu_compat emulator setup
found=$("$python" -c 'from importlib.metadata import version; print(version("torch"))')
[[ $found == "$stack".* ]] || die "$environment has torch $found, not $stack. Name another folder in VENV."
echo "Installing requirements/$wanted.txt"
install --requirement "$repository/requirements/$wanted.txt"
[[ $wanted == example ]] || install --no-deps --requirement "$repository/requirements/no-deps.txt"
if [[ $wanted == test && $(uname -m) == x86_64 ]]; then
  install_apart real-video/decoders
elif [[ $stack == 2.10 ]]; then
  install_apart real-video/lerobot
  install_apart popular
fi
echo "$inputs" >"$stamp"
