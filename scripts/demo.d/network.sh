# shellcheck shell=bash
# The demo's hosts, web servers and VPN. Nothing here touches the machine's own interfaces.
#
#   office    198.51.100.7 ┐
#   stranger  198.18.0.7   ├ internet ── wan [gateway] pods ── pods  10.42.0.11, .12 and .13
#   laptop    100.64.0.7   ┘                   tun0
#     10.8.0.2 ╌╌╌╌╌╌╌╌╌╌╌╌╌╌ OpenVPN ╌╌╌╌╌╌╌╌╌╌┘

PREFIX=causeway-demo
DIR=/run/$PREFIX
HOSTS=(gateway internet pods office stranger laptop)

on() {
    ip netns exec "$PREFIX-$1" "${@:2}"
}

# background NAME HOST COMMAND...: starts a process that outlives this script, logging to NAME.log.
background() {
    setsid --fork ip netns exec "$PREFIX-$2" "${@:3}" </dev/null >"$DIR/$1.log" 2>&1
}

# await NAME COMMAND...: waits until the command succeeds, or shows NAME.log and gives up.
await() {
    local deadline=$((SECONDS + 60))
    until "${@:2}" >/dev/null 2>&1; do
        if [ "$SECONDS" -ge "$deadline" ]; then
            tail -n 20 "$DIR/$1.log" >&2
            die "$1 did not come up; the end of its log is above"
        fi
        sleep 0.1
    done
}

# wire HOST INTERFACE ADDRESS PEER PEER_ADDRESS: joins two hosts in a /24. The peer's end is eth0.
wire() {
    on "$1" ip link add "$2" type veth peer name eth0 netns "$PREFIX-$4"
    on "$1" ip address add "$3/24" dev "$2"
    on "$1" ip link set "$2" up
    on "$4" ip address add "$5/24" dev eth0
    on "$4" ip link set eth0 up
}

make_network() {
    local host client subnet
    for host in "${HOSTS[@]}"; do
        ip netns add "$PREFIX-$host"
        on "$host" ip link set lo up
    done
    for host in gateway internet; do
        on "$host" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
    done
    wire gateway wan 203.0.113.1 internet 203.0.113.9
    on gateway ip route add default via 203.0.113.9
    on internet ip route add 192.0.2.0/24 via 203.0.113.1
    # The pods get no route beyond their link: the gateway translates every client to its own address.
    wire gateway pods 10.42.0.1 pods 10.42.0.11
    on pods ip address add 10.42.0.12/24 dev eth0
    on pods ip address add 10.42.0.13/24 dev eth0
    for client in office=198.51.100 stranger=198.18.0 laptop=100.64.0; do
        host=${client%=*} subnet=${client#*=}
        wire internet "$host" "$subnet.1" "$host" "$subnet.7"
        on "$host" ip route add default via "$subnet.1"
    done
}

start_web_servers() {
    local n
    for n in 1 2 3; do
        mkdir "$DIR/web-$n"
        echo "web-$n" >"$DIR/web-$n/index.html"
        background "web-$n" pods python3 -m http.server --bind "10.42.0.1$n" --directory "$DIR/web-$n" 8080
    done
    for n in 1 2 3; do
        await "web-$n" on pods curl --noproxy '*' -f "http://10.42.0.1$n:8080"
    done
}

# vpn_end HOST OPTION...: starts OpenVPN with a certificate from the demo's own authority.
vpn_end() {
    openssl req "${NEW_KEY[@]}" -subj "/CN=$1" -keyout "$DIR/$1.key" 2>/dev/null |
        openssl x509 -req -CA "$DIR/ca.crt" -CAkey "$DIR/ca.key" -CAcreateserial -days 30 -out "$DIR/$1.crt" 2>/dev/null
    background "openvpn-$1" "$1" openvpn --cd "$DIR" --dev tun0 --ca ca.crt --cert "$1.crt" --key "$1.key" "${@:2}"
    await "openvpn-$1" grep 'Initialization Sequence Completed' "$DIR/openvpn-$1.log"
}

NEW_KEY=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)

start_vpn() {
    openssl req -x509 "${NEW_KEY[@]}" -subj /CN=demo -days 30 -keyout "$DIR/ca.key" -out "$DIR/ca.crt" 2>/dev/null
    vpn_end gateway --dh none --topology subnet --server 10.8.0.0 255.255.255.0 --push 'route 10.43.0.0 255.255.0.0'
    vpn_end laptop --client --nobind --remote 203.0.113.1
}

# Ends the processes inside the demo's hosts. All that dpd put into the kernel goes with the gateway's namespace.
remove_network() {
    local host pid
    for host in "${HOSTS[@]}"; do
        [ -e "/run/netns/$PREFIX-$host" ] || continue
        # The shell's own `kill`, since a minimal system has no other.
        for pid in $(ip netns pids "$PREFIX-$host"); do
            kill -KILL "$pid" 2>/dev/null || true
        done
        ip netns delete "$PREFIX-$host"
    done
    rm -rf "$DIR"
}
