# What the scripts beside this file share. Source it; it changes no folder.

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
default_stack=2.13

die() {
  echo "$(basename "$0"): $*" >&2
  exit 2
}

# The environment for a stack: $VENV, or else a folder such as .venv or .venv-2.10 in the repository.
environment_of() {
  local suffix=-$1
  [[ $1 == "$default_stack" ]] && suffix=
  realpath --canonicalize-missing --no-symlinks "${VENV:-$repository/.venv$suffix}"
}

make_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "Python 3.10 or later is needed. Name one in PYTHON, as in PYTHON=python3.11."
  "$python" -m venv "$1" || die "$python could not make a virtual environment. On Debian or Ubuntu: apt install python3-venv"
}
