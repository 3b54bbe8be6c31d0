# shellcheck shell=bash
# What scripts/test-install runs inside its throwaway root, whose own network is the gateway's.
#
#   client 192.168.50.7 ── lan [gateway] pods ── backend 10.42.0.11, the Service 10.43.0.80
set -Eeuo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; tail -n 20 /run/systemd/journal' ERR
[[ -e /.causeway-root && $$ = 1 ]] || { echo "run this through scripts/test-install" && exit 2; }

CONFIG=/etc/causeway/causeway.yaml

passed() {
    echo "ok: $*"
}

fails() {
    ! "$@"
}

await() {
    local deadline=$((SECONDS + 60))
    until "$@" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || { echo "timed out: $*" && return 1; }
        sleep 0.1
    done
}

# wire INTERFACE ADDRESS HOST HOST_ADDRESS
wire() {
    ip netns add "$3"
    ip link add "$1" up type veth peer name eth0 netns "$3"
    ip address add "$2/24" dev "$1"
    ip -n "$3" address add "$4/24" dev eth0
    ip -n "$3" link set eth0 up
}

make_network() {
    ip link set lo up
    wire lan 192.168.50.1 client 192.168.50.7
    wire pods 10.42.0.1 backend 10.42.0.11
    ip -n client route add default via 192.168.50.1
    ip netns exec backend socat TCP-LISTEN:8080,fork EXEC:cat &
    await socat -u /dev/null TCP:10.42.0.11:8080,connect-timeout=1
}

configure() {
    mkdir -p /etc/causeway
    cat >"$CONFIG" <<END
manifests: [/opt/services.yaml]
serviceCIDRs: [10.43.0.0/16]
interfaces: [{name: lan, scheme: internal}, {name: pods, scheme: internal}]
END
}

# A megabyte goes through the Service and back, and the gateway has seen it.
check_traffic() {
    head -c 1M /dev/urandom >/tmp/sent
    ip netns exec client timeout 60 socat -t 60 - TCP:10.43.0.80:7 </tmp/sent >/tmp/received
    cmp /tmp/sent /tmp/received
    dpctl flows --service default/echo | grep 192.168.50.7 >/dev/null
}

kernel_state() {
    ip -details link | grep -oE 'causeway[0-9]|prog/xdp' || true
    ip route show table all type unicast | grep -v fe80::
    nft list tables
    echo "reserved: $(</proc/sys/net/ipv4/ip_local_reserved_ports)"
}

is_ready() {
    dpctl status -o json | grep -E '"ready": ?true'
}

check_cargo() {
    PATH=/opt/cargo/bin:$PATH
    configure
    dpd 2>/run/systemd/journal &
    await is_ready
    check_traffic
    passed "cargo's dpd passes traffic, and its dpctl shows the flow"
}

check_contents() {
    [ -z "$(systemd-analyze verify causeway.service 2>&1 || echo failed)" ]
    passed "systemd-analyze verify has nothing to say"

    local option page
    page=$(man --warnings dpd 2>&1)
    for option in $(dpd --help | grep -oE -- '--[a-z-]+'); do
        grep -qe "$option" <<<"$page"
    done
    man --where dpctl dpctl-explain >/dev/null
    bash -c '. /usr/share/bash-completion/completions/dpctl && complete -p dpctl' >/dev/null
    passed "manual pages and completions are in place"

    mkdir /tmp/services
    sed -E 's/^# ( |[a-z][a-zA-Z]*:)/\1/; /^kubeconfig/d' "$CONFIG" >/tmp/uncommented.yaml
    dpd --config /tmp/uncommented.yaml --check >/dev/null
    passed "the config's examples are valid"
}

# The connection that the coprocess holds still answers.
echoes() {
    local answer
    echo "$1" >&"${CONNECTION[1]}"
    read -r -t 60 -u "${CONNECTION[0]}" answer
    [ "$answer" = "$1" ]
}

check_upgrade() {
    local old
    old=$(</run/systemd/causeway.pid)
    coproc CONNECTION { ip netns exec client socat - TCP:10.43.0.80:7; }
    echoes before
    dpkg --install /opt/new/*.deb >/dev/null
    [ "$(</run/systemd/causeway.pid)" != "$old" ]
    [ "/proc/$(</run/systemd/causeway.pid)/exe" -ef /usr/bin/dpd ]
    echoes after
    check_traffic
    passed "an upgrade restarts dpd, and keeps an open connection"

    old=$(</run/systemd/causeway.pid)
    echo 'misspelt: true' >>"$CONFIG"
    dpkg --install /opt/new/*.deb 2>&1 | grep 'the old dpd keeps running' >/dev/null
    [ "$(</run/systemd/causeway.pid)" = "$old" ]
    echoes still
    passed "with a bad config, an upgrade leaves the old dpd running"
}

# check_purge STATE: the kernel goes back to what it was.
check_purge() {
    [ "$(kernel_state)" != "$1" ]
    dpkg --purge causeway >/dev/null
    diff - <(kernel_state) <<<"$1"
    fails systemctl is-active causeway
    [ -z "$(find /etc /run /usr /var/lib -name '*causeway*' -not -path '/run/systemd/*')" ]
}

configure_and_start() {
    configure
    systemctl enable --now causeway
    check_traffic
    await grep WATCHDOG=1 /run/systemd/notified
}

check_deb() {
    local untouched
    untouched=$(kernel_state)
    mkdir /run/systemd/system
    install /opt/systemctl /usr/bin/systemctl

    dpkg --install /opt/old/*.deb >/dev/null
    [ "$(kernel_state)" = "$untouched" ]
    passed "installing changes nothing in the kernel"
    check_contents
    configure_and_start
    passed "dpd passes traffic with the unit's capabilities and read-only filesystems, and feeds the watchdog"
    check_upgrade
    check_purge "$untouched"
    passed "a purge cleans up, even with a bad config"

    dpkg --install /opt/new/*.deb >/dev/null
    configure_and_start
    check_purge "$untouched"
    passed "it can be installed and purged again"
}

fails command -v cargo rustc cc gcc clang
[ -z "$(find / -xdev \( -name Cargo.toml -o -name steering.c \))" ]
passed "there is no compiler and no source here"
mkdir /run/systemd
touch /run/systemd/journal
make_network
"check_$1"
