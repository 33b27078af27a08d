# shellcheck shell=bash
# What the scripts share. They source it from the project's root.

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

has() { command -v "$1" >/dev/null; }

# Runs apt-get as root, after refreshing its lists once.
apt_get() {
  local sudo=()
  if ((EUID != 0)); then
    has sudo || die "there is no sudo; as root, run: apt-get $*"
    sudo=(sudo)
  fi
  if [[ -z ${apt_lists_fresh:-} ]]; then
    "${sudo[@]}" apt-get -qq update || say "Some package lists could not be refreshed; trying with the old ones"
    apt_lists_fresh=1
  fi
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 "$@"
}

# Installs those that are missing. PROGRAM:PACKAGE is also satisfied by a PROGRAM from anywhere else.
install_packages() {
  local wanted missing=()
  for wanted in "$@"; do
    if [[ $wanted == *:* ]] && has "${wanted%%:*}"; then continue; fi
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "${wanted#*:}" 2>/dev/null) != installed* ]]; then
      missing+=("${wanted#*:}")
    fi
  done
  ((${#missing[@]} > 0)) || return 0
  if has apt-get; then
    say "Installing ${missing[*]}"
    apt_get install -y --no-install-recommends "${missing[@]}"
  else
    say "This is not Debian or Ubuntu; going on as if it had its own packages for ${missing[*]}"
  fi
}

pip_install() { build/venv/bin/python -m pip install --quiet --disable-pip-version-check "$@"; }

# Installs a requirements file into build/venv, unless it is unchanged since the last time.
install_requirements() {
  local installed=build/venv/installed-${1//\//-}
  if ! build/venv/bin/python -c 'import pip' 2>/dev/null; then
    python3 -c 'import ensurepip, venv' 2>/dev/null || install_packages python3-venv
    python3 -m venv --clear build/venv
  fi
  if ! cmp -s "$1" "$installed"; then
    say "Installing $1 into build/venv"
    pip_install -r "$1"
    cp "$1" "$installed"
  fi
}

# Lets ccache serve one clone from what another compiled, unless the user has set it up otherwise.
if [[ -z $(ccache --get-config base_dir 2>/dev/null) ]]; then
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
fi
export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(env -u OMP_NUM_THREADS nproc)}
export CTEST_PARALLEL_LEVEL=${CTEST_PARALLEL_LEVEL:-$CMAKE_BUILD_PARALLEL_LEVEL}
