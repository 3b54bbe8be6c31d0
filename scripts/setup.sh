# shellcheck shell=bash
# Installs what the other scripts need. They source it from the project's root.

KUBERNETES_VERSION=1.34.3
HELM_VERSION=4.2.0
CARGO_DENY_VERSION=0.19.0
RELEASE=26c9e21da91a661286e9d4dc9d20a399010bb9d4
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/causeway
PATH=$PATH:/usr/sbin:/sbin

# shellcheck disable=SC2034
BUILD_PACKAGES=(build-essential clang pkg-config libelf-dev libssl-dev zlib1g-dev)

die() {
    echo "$0: $*" >&2
    exit 1
}

is_root() {
    [ "$(id -u)" = 0 ]
}

have() {
    local program
    for program; do
        command -v "$program" >/dev/null || return 1
    done
}

# Under sudo this takes the caller's toolchain, and builds outside the tree so that no file there becomes root's.
find_rust() {
    if [ -n "${SUDO_USER:-}" ] && [ "$SUDO_USER" != root ] && is_root; then
        local home
        home=$(getent passwd "$SUDO_USER" | cut -d: -f6)
        if [ -x "$home/.cargo/bin/cargo" ] && ! cargo --version >/dev/null 2>&1; then
            export RUSTUP_HOME=$home/.rustup PATH=$home/.cargo/bin:$PATH
        fi
        export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$CACHE/target}
    fi
    have cargo || PATH=$HOME/.cargo/bin:$PATH
    have cargo || die "cargo is not on PATH; install Rust from https://rustup.rs"
}

# Installs those of the Debian packages that are missing.
install_packages() {
    if ! have dpkg-query apt-get; then
        echo "This is not Debian or Ubuntu, so these or their like must be installed already: $*" >&2
        return
    fi
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    is_root || die "packages are missing; run: sudo apt-get install ${missing[*]}"

    echo "Installing ${missing[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
    # These packages start a service, and the lab needs only their programs.
    [ -d /run/systemd/system ] || return 0
    for package in "${missing[@]}"; do
        case $package in
        etcd-server) systemctl disable --now etcd ;;
        bird2) systemctl disable --now bird ;;
        nfdump) systemctl disable --now nfdump ;;
        prometheus) systemctl disable --now prometheus ;;
        esac
    done
}

# Puts kube-apiserver, kube-proxy, kubectl and the programs named on PATH: those already there, else conda-forge's, else
# Kubernetes' own.
# shellcheck disable=SC2120
install_kubernetes() {
    local programs=(kube-apiserver kube-proxy kubectl "$@") prefix=$CACHE/kubernetes-$KUBERNETES_VERSION program
    have "${programs[@]}" && return
    PATH=$prefix/bin:$PATH
    have "${programs[@]}" && return

    echo "Installing Kubernetes $KUBERNETES_VERSION in $prefix"
    if have micromamba &&
        micromamba create -y -q -p "$prefix" -c conda-forge "kubernetes-"{server,node,client}"=$KUBERNETES_VERSION"; then
        return
    fi
    mkdir -p "$prefix/bin"
    for program in "${programs[@]}"; do
        download "https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/$(go_architecture)/$program" .sha256 \
            "$prefix/$program"
        chmod +x "$prefix/$program"
        mv "$prefix/$program" "$prefix/bin/"
    done
}

# Puts cargo-deny on PATH: one already there, else conda-forge's, else one built from crates.io.
install_cargo_deny() {
    local prefix=$CACHE/cargo-deny-$CARGO_DENY_VERSION
    PATH=$PATH:$prefix/bin
    have cargo-deny && return

    echo "Installing cargo-deny $CARGO_DENY_VERSION in $prefix"
    if have micromamba && micromamba create -y -q -p "$prefix" -c conda-forge "cargo-deny=$CARGO_DENY_VERSION"; then
        return
    fi
    cargo install --locked --debug --root "$prefix" "cargo-deny@$CARGO_DENY_VERSION"
}

# Puts helm on PATH, from the same three places.
install_helm() {
    local prefix=$CACHE/helm-$HELM_VERSION platform
    have helm && return
    PATH=$prefix/bin:$PATH
    have helm && return

    echo "Installing Helm $HELM_VERSION in $prefix"
    if have micromamba && micromamba create -y -q -p "$prefix" -c conda-forge "kubernetes-helm=$HELM_VERSION"; then
        return
    fi
    mkdir -p "$prefix/bin"
    platform=linux-$(go_architecture)
    download "https://get.helm.sh/helm-v$HELM_VERSION-$platform.tar.gz" .sha256sum "$prefix/helm.tar.gz"
    tar -xzf "$prefix/helm.tar.gz" -C "$prefix/bin" --strip-components=1 "$platform/helm"
}

go_architecture() {
    case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) uname -m ;;
    esac
}

# download URL SUFFIX FILE: fetches URL, and checks it against the SHA-256 published at URL + SUFFIX.
download() {
    local sum
    if ! sum=$(curl -fsSL --retry 3 "$1$2") || ! curl -fsSL --retry 3 -o "$3" "$1"; then
        die "cannot download $1; put that program on PATH, or install micromamba"
    fi
    echo "${sum%% *}  $3" | sha256sum --check --quiet || die "$1 does not match its published checksum; try again"
}

# Puts `released-dpd` on PATH: the last release's daemon, built from this repository's history.
install_release() {
    local prefix=$CACHE/release-$RELEASE
    PATH=$PATH:$prefix/bin
    have released-dpctl && return

    echo "Building the last release in $prefix"
    local git=(git -c "safe.directory=$PWD")
    "${git[@]}" cat-file -e "$RELEASE" || "${git[@]}" fetch --quiet origin "$RELEASE" ||
        die "the upgrade test needs the commit $RELEASE; run the tests in a clone of the repository"
    mkdir -p "$prefix/source"
    "${git[@]}" archive "$RELEASE" | tar -xC "$prefix/source"
    cargo build --locked --quiet --manifest-path "$prefix/source/Cargo.toml" --target-dir "$prefix/source/target" --bins
    install -D "$prefix/source/target/debug/dpd" "$prefix/bin/released-dpd"
    install "$prefix/source/target/debug/dpctl" "$prefix/bin/released-dpctl"
    rm -rf "$prefix/source"
}
