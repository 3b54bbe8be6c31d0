# shellcheck shell=bash
# Makes minimal Debian root filesystems, and runs commands in them. Sourced after setup.sh.

# make_root DIR PACKAGES: bootstraps this machine's release, whose C library its builds need, unless DIR has it already.
make_root() {
    [ ! -e "$1/.causeway-root" ] || return 0
    [ -z "$(ls -A "$1" 2>/dev/null)" ] || die "$1 holds something other than a finished root filesystem; remove it first"
    local release
    release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    grep -qx ID=debian /etc/os-release || release=stable
    install_packages debian-archive-keyring debootstrap
    echo "Bootstrapping Debian $release in $1"
    mkdir -p "$1"
    debootstrap --variant=minbase --include="$2" "$release" "$1" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null ||
        die "debootstrap failed; see $1/debootstrap/debootstrap.log, and remove $1 before trying again"
    touch "$1/.causeway-root"
}

# overlay LOWER CHANGES AT: shows a folder at AT, and keeps whatever is written to it in CHANGES.
overlay() {
    mkdir -p "$2/upper" "$2/work" "$3"
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$2/upper,workdir=$2/work" "$3"
}

# in_root [--net] DIR MOUNTS COMMAND...: runs a command with DIR as its root, and nothing else of this machine's files.
# The function MOUNTS runs first, with exported variables only, and must mount DIR. All mounts and processes end with
# the command. With --net, it also gets an empty network.
in_root() {
    local namespaces=(--mount --pid --uts --ipc)
    [ "$1" != --net ] || { namespaces+=(--net) && shift; }
    unshare "${namespaces[@]}" --fork --kill-child bash -euc "$(declare -f overlay switch_root "$2"); $2; switch_root \"\$@\"" \
        "$0" "$1" "${@:3}"
}

# A chroot would not do: `ip netns` and the lab need the root to be their mount namespace's own.
switch_root() {
    cd "$1" || return
    mount -t proc proc proc
    mount -t sysfs sysfs sys
    mount -t tmpfs -o mode=755 tmpfs run
    mount --rbind /dev dev
    mount -t tmpfs tmpfs dev/shm
    pivot_root . mnt
    hash -r
    umount --lazy /mnt
    exec env -i HOME=/root TERM="${TERM:-dumb}" PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin "${@:2}"
}
