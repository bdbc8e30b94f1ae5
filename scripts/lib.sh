# shellcheck shell=bash
# Installing what is missing. Each function does nothing, quickly, when all is there.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/postern
# The e2e tests look for programs in $tools/*/bin.
# shellcheck disable=SC2034
tools=$cache/tools
export PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

has() {
    command -v "$1" >/dev/null
}

fail() {
    echo "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

need_debian() {
    has dpkg-query || { echo "Not Debian: make sure that you have $*" >&2; return; }
    local package missing=()
    for package in "$@"; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    echo "Installing ${missing[*]}" >&2
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null
    # Debian starts the servers that it installs. The tests start their own.
    for package in "${missing[@]}"; do
        if [[ $package =~ ^(docker-registry|haproxy|nginx|postgresql|prometheus) && -d /run/systemd/system ]]; then
            as_root systemctl disable --quiet --now "${BASH_REMATCH[1]}"
        fi
    done
}

# once STAMP WANTED COMMAND...: runs COMMAND unless it has succeeded for the same WANTED before.
once() {
    local stamp=$1 wanted=$2
    shift 2
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    "$@"
    printf '%s\n' "$wanted" >"$stamp"
}

# need_conda FOLDER PACKAGE...: packages of conda-forge, in a folder of their own.
need_conda() {
    local folder=$1 verb=create
    shift
    has micromamba || fail "Install micromamba (https://mamba.readthedocs.io) to get: $*"
    [ -d "$folder/conda-meta" ] && verb=install
    once "$folder/installed" "$*" \
        micromamba "$verb" -qy -p "$folder" --override-channels -c conda-forge "$@"
}

# need_venv FOLDER [REQUIREMENTS]: a Python environment, with the packages that the file lists.
need_venv() {
    if [ ! -x "$1/bin/pip" ]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_debian python3-venv
        python3 -m venv "$1"
    fi
    [ $# = 1 ] || once "$1/installed" "$(cat "$2")" "$1/bin/pip" install -q --requirement "$2"
}

need_rust() {
    local least found
    least=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
    found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2) || true
    has cc || need_debian gcc libc6-dev
    printf '%s\n' "$least" "${found:-0}" | sort -CV && return
    if ! has rustup && grep -qs bookworm /etc/os-release; then
        # Debian 12 has no rustup, but keeps a current Rust under these names.
        need_debian ca-certificates rustc-web cargo-web
        return
    fi
    has rustup || need_debian ca-certificates rustup
    rustup toolchain install --no-self-update "$least"
    export RUSTUP_TOOLCHAIN=$least
}

# Builds the binary, and sets $postern to its path.
build_postern() {
    need_rust
    cargo build --locked --manifest-path "$root/Cargo.toml"
    # shellcheck disable=SC2034
    postern=$(realpath "${CARGO_TARGET_DIR:-$root/target}/debug/postern")
}

# Builds the release binary, unless POSTERN_BINARY names one already, and exports its path as that.
need_release() {
    if [ -z "${POSTERN_BINARY:-}" ]; then
        need_rust
        cargo build --locked --release --manifest-path "$root/Cargo.toml"
        POSTERN_BINARY=${CARGO_TARGET_DIR:-$root/target}/release/postern
    fi
    POSTERN_BINARY=$(realpath "$POSTERN_BINARY")
    export POSTERN_BINARY
}
