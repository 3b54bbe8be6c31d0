// Decides whether a packet is ours. It translates nothing, and needs no daemon: all it reads outlives the process.
#pragma once

#include "index.h"

#define SECOND 1000000000ull
// How long an inbound conversation other than TCP may be silent.
#define INBOUND_TIMEOUT (180 * SECOND)
// How long a packet may take from one link to the next, waiting for its neighbour.
#define ARRIVAL_TIMEOUT (4 * SECOND)
// The bits of `tc_index` that a tag may use. A guard has the other.
#define ARRIVAL_TAG 0x7fff
#define DATAGRAM_TIMEOUT (10 * SECOND)

// The link that a packet came in on. At its own hook that is `ifindex` too, but not at a shaper's, which is an ifb device's.
INLINE u32 arrived_by(const struct __sk_buff *skb)
{
    return skb->ingress_ifindex ?: skb->ifindex;
}

INLINE u32 find_frontend(const union address *address, u16 port, u8 protocol)
{
    struct frontend key = {.address = *address, .port = port, .protocol = protocol};
    const u32 *flags = bpf_map_lookup_elem(&frontends, &key);
    return flags ? *flags : 0;
}

INLINE u32 find_range(u32 scope, const union address *address)
{
    struct range key = {.prefix_length = 32 + 128, .scope = scope};
    __builtin_memcpy(key.address, address, sizeof key.address);
    const u32 *value = bpf_map_lookup_elem(&ranges, &key);
    return value ? *value : 0;
}

// `flags` are those of the destination, which is not an exclusive address.
VERIFIED_ONCE int is_to_port_or_range(const struct packet *packet, u32 flags, int after_routing)
{
    if (!packet)
        return false;
    u32 range = flags & ADDRESS_LOCAL ? RANGE_HOST : find_range(0, &packet->dst);
    if (packet->body == BODY_HIDDEN)
        return flags || range;
    if (packet->body == BODY_PORTS) {
        union address unspecified = {.words[2] = packet->v6 ? 0 : MAPPED_PREFIX};
        u16 port = packet->ports >> 16;
        // Another proxy may serve a node port on any address of the host, so strangers must not get at those either.
        u32 node_port = flags & ADDRESS_NODE_PORTS               ? ADDRESS_SHARED
                        : range == RANGE_HOST && !after_routing ? ADDRESS_EXCLUSIVE
                                                                : 0;
        if (node_port && find_frontend(&unspecified, port, packet->protocol) & node_port)
            return true;
        if (flags & ADDRESS_SHARED && find_frontend(&packet->dst, port, packet->protocol))
            return true;
    }
    return range == RANGE_SERVICES;
}

VERIFIED_ONCE int is_to_frontend(const struct packet *packet)
{
    if (!packet)
        return false;
    u32 flags = find_frontend(&packet->dst, 0, 0);
    return flags & ADDRESS_EXCLUSIVE || is_to_port_or_range(packet, flags, false);
}

INLINE bool is_ours(const struct settings *settings, const struct packet *packet, bool after_routing)
{
    // Addresses are few and stay cached. The index is large, and unlike a worker this cannot fetch its lines ahead.
    u32 flags = find_frontend(&packet->dst, 0, 0);
    if (flags & ADDRESS_EXCLUSIVE)
        return true;
    u64 slot = packet->body == BODY_PORTS ? find_slot(hash_flow(settings, packet), settings->buckets) : 0;
    return (slot && (after_routing || !(slot & SLOT_AFTER_ROUTING))) ||
           is_to_port_or_range(packet, flags, after_routing);
}

INLINE bool matches_egress_rule(u32 ifindex, const struct packet *packet)
{
    u32 rule = find_range(ifindex, &packet->src);
    return rule && !find_range(rule, &packet->dst);
}

INLINE void note(void *map, u64 outbound_hash)
{
    u64 now = bpf_ktime_get_ns();
    u64 *seen = bpf_map_lookup_elem(map, &outbound_hash);
    if (!seen)
        bpf_map_update_elem(map, &outbound_hash, &now, BPF_ANY);
    else if (now - *seen > SECOND)
        *seen = now;
}

// Follows a packet that comes in against an egress rule. It opens a conversation only if it leaves again for the same
// destination: the firewall may drop it, and a DNAT rule may turn it into another. A tag finds it again after SNAT.
VERIFIED_ONCE int follow_inbound(struct __sk_buff *skb, const struct packet *packet, int after_routing)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet || packet->body == BODY_ICMP_ERROR || !settings->has_egress_rules)
        return 0;
    // The hashes are those of the answer.
    u32 ports = packet->ports << 16 | packet->ports >> 16;
    u64 flow = hash(settings, &packet->dst, &packet->src, packet->v6, ports | (u64)packet->protocol << 32);
    u64 tag = after_routing ? skb->tc_index : flow & ARRIVAL_TAG;
    u64 tagged = hash(settings, &packet->dst, &packet->dst, packet->v6, (u16)ports | tag << 48);
    if (after_routing) {
        const u64 *original = bpf_map_lookup_elem(&arrivals, &tagged);
        flow = original ? *original : flow;
        const u64 *arrived = bpf_map_lookup_elem(&arrivals, &flow);
        if (arrived && bpf_ktime_get_ns() - *arrived < ARRIVAL_TIMEOUT)
            note(&inbound, flow);
    } else if (!find_range(arrived_by(skb), &packet->dst)) {
        return 0;
    } else if (find_frontend(&packet->dst, 0, 0) & ADDRESS_LOCAL) {
        note(&inbound, flow);
    } else {
        note(&arrivals, flow);
        skb->tc_index = tag;
        const u64 *original = bpf_map_lookup_elem(&arrivals, &tagged);
        if (!original || *original != flow)
            bpf_map_update_elem(&arrivals, &tagged, &flow, BPF_ANY);
    }
    return 0;
}

// An egress rule also matches the replies to conversations that came in without us. Those must pass unchanged.
INLINE bool answers_inbound(u64 hash, u8 protocol, u8 tcp_flags)
{
    u8 handshake = tcp_flags & (TCP_SYN | TCP_ACK);
    if (handshake != (TCP_SYN | TCP_ACK)) {
        const u64 *seen = bpf_map_lookup_elem(&inbound, &hash);
        if (!seen || handshake == TCP_SYN || (protocol != IPPROTO_TCP && bpf_ktime_get_ns() - *seen > INBOUND_TIMEOUT))
            return false;
    }
    note(&inbound, hash);
    return true;
}

// Where a packet is met. With `br_netfilter`, another proxy's rules act on a frame between a bridge's port and the bridge.
enum place { BEFORE_ROUTING, AFTER_ROUTING, BEFORE_BRIDGING };

// The verdict on a packet that has its transport header.
VERIFIED_ONCE int wants_head(struct __sk_buff *skb, const struct packet *packet, enum place place)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet || packet->body == BODY_LINK_CONTROL)
        return false;
    if (place == BEFORE_BRIDGING)
        return is_to_frontend(packet);
    bool after_routing = place == AFTER_ROUTING;
    // An ICMP error belongs to the flow of the packet that it quotes, and travels against it.
    struct packet flow = {.v6 = packet->v6};
    if (packet->body == BODY_ICMP_ERROR && parse(skb, packet->transport + ICMP_HEADER_LENGTH, &flow) &&
        flow.src.halves[0] == packet->dst.halves[0] && flow.src.halves[1] == packet->dst.halves[1])
        reverse(&flow);
    else
        flow = *packet;
    if (is_ours(settings, &flow, after_routing))
        return true;

    follow_inbound(skb, packet, after_routing);
    if (!after_routing || !matches_egress_rule(skb->ifindex, packet))
        return false;
    u8 tcp_flags = 0;
    if (packet->protocol == IPPROTO_TCP)
        bpf_skb_load_bytes(skb, packet->transport + TCP_FLAGS_OFFSET, &tcp_flags, 1);
    return !answers_inbound(hash_flow(settings, &flow), flow.protocol, tcp_flags);
}

INLINE bool may_be_replier(const struct settings *settings, const struct packet *packet)
{
    u32 bit = (hash(settings, &packet->src, &packet->src, packet->v6, (u64)IPPROTO_UDP << 32) >> 32) * REPLIER_BITS >> 32;
    u32 at = settings->buckets + bit / 512;
    const u64 *line = bpf_map_lookup_elem(&flow_index, &at);
    return line && line[bit / 64 % 8] >> bit % 64 & 1;
}

INLINE bool is_forwarded_out(const struct __sk_buff *skb)
{
    u32 ifindex = skb->ifindex;
    const struct link *link = bpf_map_lookup_elem(&links, &ifindex);
    return skb->ingress_ifindex && link && link->flags & LINK_LEADS_OUT;
}

// What is known of a datagram, in the low bits of its time.
enum { DATAGRAM_FOREIGN, DATAGRAM_OURS, DATAGRAM_UNDECIDED, DATAGRAM_UNKNOWN };

// Later fragments follow the first, so the fragments of others' traffic never depend on the daemon if they come in order.
// One that overtakes the first is taken if it could be ours, and the first is then taken too, for the daemon to decide.
VERIFIED_ONCE int wants_fragment(struct __sk_buff *skb, const struct packet *packet, enum place place)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet)
        return false;
    bool after_routing = place == AFTER_ROUTING;
    u64 key = hash(settings, &packet->src, &packet->dst, packet->v6, packet->fragment_id);
    u32 queue_hash = key >> 32;
    key += (u64)skb->ifindex << 1 | after_routing;
    u64 now = bpf_ktime_get_ns();
    const u64 *seen = bpf_map_lookup_elem(&datagrams, &key);
    u64 known = seen && now - (*seen & ~3ull) < DATAGRAM_TIMEOUT ? *seen & 3 : DATAGRAM_UNKNOWN;

    bool take;
    u64 state;
    if (packet->piece == FIRST_FRAGMENT) {
        state = wants_head(skb, packet, place) ? DATAGRAM_OURS : DATAGRAM_FOREIGN;
        take = state == DATAGRAM_OURS || (known == DATAGRAM_UNDECIDED && daemon_is_up());
    } else if (known != DATAGRAM_UNKNOWN) {
        state = known;
        take = known != DATAGRAM_FOREIGN;
    } else {
        state = DATAGRAM_UNDECIDED;
        take = is_to_frontend(packet) || (after_routing && matches_egress_rule(skb->ifindex, packet)) ||
               (daemon_is_up() && find_frontend(&packet->dst, 0, 0)) ||
               // With no daemon, only what would show a backend's address to the outside is given up.
               ((daemon_is_up() || (after_routing && is_forwarded_out(skb))) && may_be_replier(settings, packet));
        if (!take)
            return false;
    }
    if (packet->piece == FIRST_FRAGMENT || state != known) {
        state |= now & ~3ull;
        bpf_map_update_elem(&datagrams, &key, &state, BPF_ANY);
    }
    // One worker puts the datagram together, so all its fragments must choose the same queue of the host port.
    if (take)
        bpf_set_hash(skb, queue_hash);
    return take;
}
