# shellcheck shell=bash
# What scripts/test-install runs inside its throwaway root, whose own network is the gateway's.
#
#   client 192.168.50.7 ── lan [gateway] pods ── backend 10.42.0.11, the Service 10.43.0.80
set -Eeuo pipefail
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; tail -n 20 /run/log' ERR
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

is_ready() {
    dpctl status -o json | grep -E '"ready": ?true'
}

fails command -v cargo rustc cc gcc clang
[ -z "$(find / -xdev \( -name Cargo.toml -o -name steering.c \))" ]
passed "there is no compiler and no source here"
make_network
PATH=/opt/cargo/bin:$PATH
configure
dpd 2>/run/log &
await is_ready
check_traffic
passed "cargo's dpd passes traffic, and its dpctl shows the flow"
