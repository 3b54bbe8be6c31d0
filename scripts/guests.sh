# shellcheck shell=bash
# Builds QEMU, a Debian guest and stock kernels for it, all from Debian's packages, in the cache. Sourced after setup.sh.

export CAUSEWAY_GUESTS=$CACHE/guests

GUEST_PACKAGES=apparmor,bpftool,ca-certificates,containerd,containernetworking-plugins,curl,dbus,ethtool,iproute2,iptables
GUEST_PACKAGES+=,iputils-ping,kmod,libelf1t64,nftables,openssl,procps,runc,socat,systemd-sysv,tcpdump,udev,wireguard-tools
GUEST_PACKAGES+=,libstrongswan-standard-plugins,strongswan-charon,strongswan-swanctl
# The suite whose kernel each guest runs.
declare -A KERNEL_SUITES=([6.1]=bookworm [6.12]=trixie [newest]=trixie-backports)

# bootstrap SUITE DIR OPTION...: installs or unpacks the suite's packages in DIR. A backports suite brings its base along.
bootstrap() {
    local mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian} base=${1%-backports}
    local sources=("deb $mirror $base main")
    [ "$base" = "$1" ] || sources+=("deb $mirror $1 main")
    unshare --mount mmdebstrap --quiet --mode=root --architectures=amd64 --aptopt='APT::Sandbox::User "root"' \
        --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${@:3}" "$base" "$2" "${sources[@]}"
}

# build_once NAME FUNCTION ARGUMENT...: has the function fill a folder of that name, unless the same code has done so.
build_once() {
    local part=$CAUSEWAY_GUESTS/$1 recipe
    recipe=$(declare -f bootstrap "$2" && echo "${@:3}")
    [ "$(cat "$part/recipe" 2>/dev/null)" != "$recipe" ] || return 0
    install_packages debian-archive-keyring e2fsprogs kmod mmdebstrap xz-utils
    echo "Building $part"
    rm -rf --one-file-system "$part"
    mkdir -p "$part"
    (cd "$part" && "${@:2}")
    echo "$recipe" >"$part/recipe"
}

# Debian 12's own QEMU has no igb. This one runs by the C library that comes with it.
make_qemu() {
    bootstrap trixie . --variant=extract --include=qemu-system-x86
}

# make_disk PACKAGES AGENT_UNIT
# Loading Debian's hundred AppArmor profiles is half of a boot. AppArmor stays on, and containerd brings its own.
make_disk() {
    echo "$2" >agent.service
    # shellcheck disable=SC2016
    bootstrap trixie root --variant=apt --include="$1" --dpkgopt=force-unsafe-io \
        --customize-hook='copy-in agent.service /etc/systemd/system' \
        --customize-hook='chroot "$1" systemctl --quiet enable agent systemd-networkd' \
        --customize-hook='chroot "$1" systemctl --quiet disable apparmor containerd apt-daily.timer apt-daily-upgrade.timer' \
        --customize-hook='chroot "$1" systemctl --quiet mask getty.target strongswan-starter systemd-binfmt ldconfig'
    echo gateway >root/etc/hostname
    echo '127.0.0.1 localhost gateway' >root/etc/hosts
    : >root/etc/resolv.conf
    mkdir -p root/share root/usr/lib/modules
    mke2fs -q -t ext4 -d root disk.img 6G >/dev/null
    rm -rf --one-file-system root
}

# make_kernel SUITE INIT: the kernel, a disk with its modules, and an initramfs with those that mount both disks.
make_kernel() {
    local modules version module count=100
    bootstrap "$1" debs --variant=extract --include="linux-image-amd64/$1,busybox-static"
    cp "$(find debs -type f -name 'vmlinuz*' -print -quit)" vmlinuz
    modules=$(dirname "$(find debs -type d -path '*/lib/modules/*/kernel' -prune)")
    version=$(basename "$modules")
    mkdir -p tree/lib/modules initramfs/{dev,modules,root}
    mv "$modules" tree/lib/modules/
    rm -rf tree/lib/modules/*/kernel/{sound,drivers/{gpu,iio,media,net/wireless,staging}}
    depmod --basedir tree "$version"
    modprobe --dirname tree --set-version "$version" --show-depends --all \
        virtio_pci virtio_blk virtio_console 9pnet_virtio 9p crc32c ext4 | awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
        while read -r module; do
            xz --decompress --stdout --force "$module" >"initramfs/modules/$count.ko"
            count=$((count + 1))
        done
    echo "$2" | install /dev/stdin initramfs/init
    install -t initramfs "$(find debs -type f -path '*/bin/busybox')"
    (cd initramfs && find . | ./busybox cpio -o -H newc 2>/dev/null) >initrd
    mke2fs -q -t ext4 -d tree/lib/modules modules.img 1G >/dev/null
    rm -rf debs tree initramfs
}

# install_guests KERNEL...: builds whatever guests with these kernels still lack.
install_guests() (
    mkdir -p "$CAUSEWAY_GUESTS"
    exec 9<"$CAUSEWAY_GUESTS"
    flock 9
    build_once qemu make_qemu
    build_once disk make_disk "$GUEST_PACKAGES" "$(<scripts/guests.d/agent.service)"
    for kernel; do
        build_once "linux-$kernel" make_kernel "${KERNEL_SUITES[$kernel]}" "$(<scripts/guests.d/init)"
    done
)
