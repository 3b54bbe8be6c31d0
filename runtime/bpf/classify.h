// Decides whether a packet is ours. It translates nothing, and needs no daemon: all it reads outlives the process.
#pragma once

#include "guard.h"
#include "label.h"

#define SECOND 1000000000ull
// How long an inbound conversation other than TCP may be silent.
#define INBOUND_TIMEOUT (180 * SECOND)
// How long a packet may take from one link to the next, waiting for its neighbour.
#define ARRIVAL_TIMEOUT (4 * SECOND)
// The bits of `tc_index` that an arrival's tag may use. The values in `label.h` all have the top bit, so no tag is one.
#define ARRIVAL_TAG 0x7fff
#define DATAGRAM_TIMEOUT (10 * SECOND)

// The link that a packet came in on. At its own hook that is `ifindex` too, but not at a shaper's, which is an ifb device's.
INLINE u32 arrived_by(const struct __sk_buff *skb)
{
    return skb->ingress_ifindex ?: skb->ifindex;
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
        // Another proxy may serve a node port on any address of the host, so strangers must not get at those either.
        u32 node_port = flags & ADDRESS_NODE_PORTS               ? ADDRESS_SHARED
                        : range == RANGE_HOST && !after_routing ? ADDRESS_EXCLUSIVE
                                                                : 0;
        if (node_port && find_node_port(packet) & node_port)
            return true;
        if (flags & ADDRESS_SHARED && find_frontend(&packet->dst, packet->ports >> 16, packet->protocol))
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

INLINE bool is_reply_slot(const struct settings *settings, u64 hash)
{
    return find_slot(hash, settings->buckets) & SLOT_DIRECTION;
}

// Whether a datagram with no flow comes from a TFTP server that one of ours has just asked, but from another port.
VERIFIED_ONCE int answers_tftp(const struct packet *packet)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet)
        return false;
#pragma nounroll
    for (int n = 0; n < TFTP_PORTS && settings->tftp_ports[n]; n++) {
        u64 rest = (packet->ports & 0xffff0000) | settings->tftp_ports[n] | (u64)IPPROTO_UDP << 32;
        if (is_reply_slot(settings, hash(settings, &packet->src, &packet->dst, packet->v6, rest)))
            return true;
    }
    return false;
}

// Whether a packet for a frontend on one of the host's addresses answers a connection that began there.
VERIFIED_ONCE int answers_host(const struct packet *packet)
{
    const struct settings *settings = get_settings();
    return settings && packet && packet->body == BODY_PORTS && !opens(packet) &&
           find_bystander(hash_answer(settings, packet), bystanders_time(settings)) & BYSTANDER_OWN;
}

INLINE bool is_ours(const struct settings *settings, const struct packet *packet, bool after_routing)
{
    // Addresses are few and stay cached. The index is large, and unlike a worker this cannot fetch its lines ahead.
    u32 flags = find_frontend(&packet->dst, 0, 0);
    if (flags & ADDRESS_EXCLUSIVE)
        return true;
    u64 slot = packet->body == BODY_PORTS ? find_slot(hash_flow(settings, packet), settings->buckets) : 0;
    if (slot && !(slot & (after_routing ? SLOT_BEFORE_ROUTING : SLOT_AFTER_ROUTING)))
        return true;
    if (is_to_port_or_range(packet, flags, after_routing))
        return !(flags & ADDRESS_LOCAL && answers_host(packet));
    return settings->tftp_ports[0] && packet->protocol == IPPROTO_UDP && answers_tftp(packet);
}

VERIFIED_ONCE int matches_egress_rule(u32 ifindex, const struct packet *packet)
{
    u32 rule = packet ? find_range(ifindex, &packet->src) : 0;
    return rule && !find_range(rule, &packet->dst) && !is_hosts(&packet->src);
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
    u64 flow = hash_answer(settings, packet);
    u64 tag = after_routing ? skb->tc_index : flow & ARRIVAL_TAG;
    u64 tagged = hash(settings, &packet->dst, &packet->dst, packet->v6, packet->ports >> 16 | tag << 48);
    if (after_routing) {
        const u64 *original = bpf_map_lookup_elem(&arrivals, &tagged);
        flow = original ? *original : flow;
        const u64 *arrived = bpf_map_lookup_elem(&arrivals, &flow);
        if (arrived && bpf_ktime_get_ns() - *arrived < ARRIVAL_TIMEOUT)
            note(&inbound, flow);
    } else if (find_range(arrived_by(skb), &packet->dst) && !(find_frontend(&packet->dst, 0, 0) & ADDRESS_LOCAL)) {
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

// Whether a packet that is about to leave, and has no flow, is ours after all: by an egress rule, or because it is new and
// has the tuple of a flow's packets. If not, it is noted. `flow` is the packet, or else the one that it is an error about.
VERIFIED_ONCE int wants_leaving(struct __sk_buff *skb, const struct packet *packet, const struct packet *flow)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet || !flow)
        return false;
    bool leaves_host = skb->ifindex != LOOPBACK_INDEX;
    u64 hash = hash_flow(settings, flow), now = bystanders_time(settings), link = link_mark(skb->ifindex);
    u64 old = leaves_host && flow->body == BODY_PORTS ? find_bystander(hash, now) : 0;
    bool is_known = old && !opens(packet) && (!(old & BYSTANDER_LINK) || (old & BYSTANDER_LINK) == link);
    if (!is_known && settings->has_egress_rules && matches_egress_rule(skb->ifindex, packet) &&
        !answers_inbound(hash, flow->protocol, packet->tcp_flags)) {
        // The egress rule takes this tuple, so the bystander that had it is forgotten. Otherwise packets that come after the
        // new flow has ended would pass for that bystander's, and leave untranslated.
        if (old)
            store_bystander(hash, 0, now);
        return true;
    }
    if (!leaves_host || packet->body != BODY_PORTS || skb->tc_index == TRANSLATED)
        return false;
    if (!is_known && (packet->protocol != IPPROTO_TCP || opens(packet)) && packet->protocol != PORTLESS &&
        is_reply_slot(settings, hash_answer(settings, packet)))
        return true;
    note_bystander(settings, packet, old, is_known, link);
    return false;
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
    // A reply that we have translated back can have the tuple of another flow's replies. It must not be translated twice.
    if (after_routing && skb->tc_index == TRANSLATED && is_reply_slot(settings, hash_flow(settings, &flow)))
        return false;
    if (is_ours(settings, &flow, after_routing) ||
        (settings->restricts && !after_routing && is_to_guarded_pod(arrived_by(skb), &flow)))
        return true;

    follow_inbound(skb, packet, after_routing);
    if (after_routing)
        return wants_leaving(skb, packet, &flow);
    if (settings->has_tunnels)
        note_before_tunnel(packet);
    if (packet->tcp_flags & TCP_RST)
        move_bystander(hash_answer(settings, packet), 0, STATE_CLOSING, bystanders_time(settings));
    return false;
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
    return skb->ingress_ifindex && link && link->flags & STEERED_LEADS_OUT;
}

// What is known of a datagram, in the low bits of its time.
enum { DATAGRAM_FOREIGN, DATAGRAM_OURS, DATAGRAM_UNDECIDED, DATAGRAM_UNKNOWN };

// Later fragments follow the first, so the fragments of others' traffic never depend on the daemon if they come in order.
// One that overtakes the first is taken if it could be ours, and the first is then taken too, for the daemon to decide.
// The caller asks `wants_head` about a first one, as the two calls together would need more stack than Linux 6.1 allows.
VERIFIED_ONCE int wants_fragment(struct __sk_buff *skb, const struct packet *packet, enum place place, int is_wanted)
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
        state = is_wanted ? DATAGRAM_OURS : DATAGRAM_FOREIGN;
        take = state == DATAGRAM_OURS || (known == DATAGRAM_UNDECIDED && daemon_is_up(settings));
    } else if (known != DATAGRAM_UNKNOWN) {
        state = known;
        take = known != DATAGRAM_FOREIGN;
    } else {
        state = DATAGRAM_UNDECIDED;
        take = is_to_frontend(packet) || (after_routing && matches_egress_rule(skb->ifindex, packet)) ||
               (daemon_is_up(settings) && find_frontend(&packet->dst, 0, 0)) ||
               (settings->restricts && place == BEFORE_ROUTING && is_to_guarded_pod(arrived_by(skb), packet)) ||
               // With no daemon, only what would show a backend's address to the outside is given up.
               ((daemon_is_up(settings) || (after_routing && is_forwarded_out(skb))) && may_be_replier(settings, packet));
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
