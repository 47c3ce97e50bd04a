# Sourced by setup.sh: an aarch64 Python under qemu, on an x86-64 machine with Debian 12.
# Everything is unpacked in the environment's folder, about 1.6 GB. The system's packages and binfmt stay as they are.

# apt-get for one architecture, with its lists and downloads in the environment's folder.
apt_for() {
  local state=$environment/apt/$1
  mkdir -p "$state"/{lists,archives}/partial
  # The host's packages need not be fetched again. For aarch64, none is installed.
  local installed=/var/lib/dpkg/status
  [[ $1 == amd64 ]] || installed=/dev/null
  apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "APT::Sandbox::User=$(id -un)" \
    -o Acquire::Retries=3 -o Debug::NoLocking=1 \
    -o "Dir::State=$state" -o "Dir::State::status=$installed" -o "Dir::Cache=$state" "${@:2}"
}

# unpack_packages ARCHITECTURE FOLDER PACKAGE...
unpack_packages() {
  apt_for "$1" update
  apt_for "$1" --yes --download-only --reinstall --no-install-recommends install "${@:3}"
  for package in "$environment/apt/$1"/archives/*.deb; do dpkg-deb --extract "$package" "$2"; done
}

write_launcher() {
  printf '#!/bin/sh\n%s "$@"\n' "$2" >"$environment/bin/$1"
  chmod +x "$environment/bin/$1"
}

set_up_under_qemu() {
  grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release ||
    die "the aarch64 stack needs an Arm machine, or Debian 12, whose qemu and cross compiler it unpacks."
  local root=$environment/root tools=$environment/tools site=$environment/lib/python3.11/site-packages
  rm -rf "$root" "$tools" "$site" "${environment:?}/apt"
  mkdir -p "$root" "$tools" "$site" "$environment/bin"
  unpack_packages arm64 "$root" python3.11 libstdc++6 libgomp1
  unpack_packages amd64 "$tools" qemu-user-static g++-12-aarch64-linux-gnu
  rm -r "${environment:?}/apt"

  printf 'home = %s\ninclude-system-site-packages = false\n' "$root/usr/bin" >"$environment/pyvenv.cfg"
  # neoverse-n1 is ARMv8.2 without SVE, like the Kunpeng 920. -0 makes the launcher sys.executable, for child Pythons.
  # qemu keeps a record of each mapped page, so without the ulimit a huge mapping would exhaust the host's memory.
  write_launcher python "ulimit -v 12000000; export CXX='$environment/bin/c++'
exec '$tools/usr/bin/qemu-aarch64-static' -cpu neoverse-n1 -L '$root' -0 '$python' '$root/usr/bin/python3.11'"
  write_launcher npu-compat "exec '$python' -m npu_compat"
  # A cross compiler that the system already has finds its own files.
  local sysroot=
  [[ -d /usr/aarch64-linux-gnu/include/c++ ]] || sysroot="--sysroot='$tools'"
  write_launcher c++ "LD_LIBRARY_PATH='$tools/usr/lib/x86_64-linux-gnu' exec '$tools/usr/bin/aarch64-linux-gnu-g++-12' $sysroot"

  # The host's pip is far quicker. It would read torch's markers for the host and fetch CUDA, hence --no-deps.
  local host=${PYTHON:-python3} said
  said=$("$host" -m pip install --quiet --disable-pip-version-check --target "$site" --no-deps --no-compile \
    --only-binary=:all: --python-version=3.11 --platform=manylinux{_2_28,_2_27,_2_24,_2_17,2014}_aarch64 \
    --requirement "$repository/requirements/aarch64.txt" torch_npu==2.6.0.post3 2>&1) ||
    die "pip could not install requirements/aarch64.txt:"$'\n'"$said"
  echo "$repository/src" >"$site/_npu_compat_source.pth"
  cp "$repository/src/npu_compat/processes/hook/npu_compat.pth" "$site"
  # Bytecode is the same on both architectures, and the host writes it many times faster.
  if "$host" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; then
    "$host" -m compileall -qq -x '/tests?/|/transformers/models/.*/|/torch/testing/_internal/' \
      "$site" "$root/usr/lib/python3.11" "$repository/src" || true
  fi
  "$python" -m npu_compat emulator setup
}
