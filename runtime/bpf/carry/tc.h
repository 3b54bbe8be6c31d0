// Carries a socket buffer, with its GSO and its checksum offload as they are.
#pragma once

#include "../ipsec.h"
#include "../label.h"
#include "flow.h"
#include "samples.h"

// Copies headers that may be shared, or lie in pages. A direct store would have every packet's made writable, ours or not.
INLINE bool move_headers(struct __sk_buff *skb, struct trip *trip, u64 length, bool is_store)
{
    void *start = &trip->headers;
    if (trip->v6) {
        if (!is_bounded(&length, sizeof trip->headers))
            return false;
    } else {
        start = &trip->headers.v4;
        if (!is_bounded(&length, sizeof trip->headers - sizeof trip->headers.unused))
            return false;
    }
    return !(is_store ? bpf_skb_store_bytes(skb, trip->at, start, length, BPF_F_RECOMPUTE_CSUM)
                      : bpf_skb_load_bytes(skb, trip->at, start, length));
}

VERIFIED_ONCE int sample_skb(struct __sk_buff *skb, const struct trip *trip, u64 length)
{
    struct sample *sample = get_draft();
    if (!sample || !trip || !is_bounded(&length, MAX_SNAP - ETH_HLEN))
        return 0;
    if (!trip->at || bpf_skb_load_bytes(skb, 0, sample->before, ETH_HLEN))
        __builtin_memset(sample->before, 0, ETH_HLEN);
    return bpf_skb_load_bytes(skb, trip->at, sample->before + ETH_HLEN, length) ? 0 : send_sample(trip, ETH_HLEN + length);
}

INLINE bool store_headers(struct __sk_buff *skb, struct trip *trip)
{
    if (!trip->may_be_unfinished)
        return move_headers(skb, trip, changed_length(trip), true);
    // Only the kernel knows whether the checksum is finished. If it is not, it covers the addresses and nothing else.
    u32 check = trip->at + ip_header_length(trip) - sizeof trip->headers.words;
    u64 flags = 0;
    if (trip->is_tcp) {
        trip->headers.tcp.check = trip->old_check;
        check += __builtin_offsetof(struct headers, tcp.check);
    } else {
        trip->headers.udp.check = trip->old_check;
        check += __builtin_offsetof(struct headers, udp.check);
        flags = BPF_F_MARK_MANGLED_0;
    }
    if (!move_headers(skb, trip, changed_length(trip), true) ||
        bpf_l4_csum_replace(skb, check, 0, trip->address_delta, flags | BPF_F_PSEUDO_HDR) ||
        bpf_l4_csum_replace(skb, check, 0, trip->transport_delta, flags))
        return false;
    // With `CHECKSUM_COMPLETE` the buffer has the NIC's sum of the whole packet. The calls above keep that right, except
    // for the last change to the checksum field, which is added here.
    if (trip->is_tcp || trip->old_check)
        bpf_csum_update(skb, (u16)~trip->transport_delta);
    return true;
}

// Sends a packet that has its new headers on its hop.
INLINE int leave(struct __sk_buff *skb, const struct trip *trip, u32 host_port)
{
    u32 link = FIELD(trip->out[0], LINK_INDEX);
    bool injects = trip->hop[0] & HOP_INJECTS;
    // If the hop is where the kernel is taking the packet anyway, it goes on. A decrypted packet cannot, since the kernel
    // would check its new addresses against the IPsec policies.
    if (link == skb->ifindex && (trip->hook == HOOK_INGRESS ? injects && !trip->is_decrypted : trip->is_masqueraded)) {
        skb->tc_index = TRANSLATED;
        return TC_ACT_UNSPEC;
    }
    if (!trip->at && bpf_skb_change_head(skb, ETH_HLEN, 0))
        return lose(LOSS_NOT_CARRIED, TC_ACT_SHOT);
    skb->mark = 0;
    // A tunnel may need a route, and the buffer may still have another. Crossing to the host port drops that.
    if (injects || trip->out[0] & LINK_TUNNEL) {
        bool is_received = injects && FIELD(trip->hop[0], HOP_LINK);
        u8 order = trip->hop[0] & HOP_ROUTED ? ORDER_ROUTE : is_received ? ORDER_INJECT : ORDER_OUT;
        u64 next = LABEL_MARKER | (injects || trip->hop[0] & HOP_HAS_ADDRESS ? 0 : NEXT_DESTINATION << 8);
        if (!write_order(skb, order, link, is_received ? trip->out[1] : next))
            return lose(LOSS_NOT_CARRIED, TC_ACT_SHOT);
        return bpf_redirect(host_port, BPF_F_INGRESS);
    }
    // The kernel finds the neighbour's MAC, and keeps it fresh whether dpd runs or not.
    union address next = {{trip->hop[2], trip->hop[3]}};
    if (!(trip->hop[0] & HOP_HAS_ADDRESS) && trip->v6)
        next = (union address){{trip->headers.words[3], trip->headers.words[4]}};
    else if (!(trip->hop[0] & HOP_HAS_ADDRESS))
        set_ipv4(&next, trip->headers.v4.daddr);
    skb->tc_index = GUARD_EGRESS;
    return send_to_neighbour(link, &next);
}

INLINE bool is_decrypted(struct __sk_buff *skb, const struct trip *trip)
{
    union address source = {{trip->headers.words[1], trip->headers.words[2]}};
    if (!trip->v6)
        set_ipv4(&source, trip->headers.v4.saddr);
    return is_from_its_tunnel(skb, &source);
}

// For an untagged IP packet: the hook's action if it is carried, and else its `enum fate`.
VERIFIED_ONCE int carry_skb(struct __sk_buff *skb, u32 at, u32 came_by, u32 hook, int is_before_bridging)
{
    const struct settings *settings = get_settings();
    struct trip *trip = get_trip();
    if (!settings || !trip || skb->pkt_type == PACKET_BROADCAST || skb->pkt_type == PACKET_MULTICAST)
        return FOR_WORKER;
    trip->length = skb->len - at;
    trip->gso_size = skb->gso_size;
    trip->gso_segs = skb->gso_segs;
    trip->at = at;
    trip->came_by = came_by;
    trip->leaves_by = skb->ifindex;
    trip->hook = hook;
    trip->v6 = skb->protocol == BE16(ETH_P_IPV6);
    trip->is_before_bridging = is_before_bridging;
    trip->is_xdp = false;
    u32 most = ip_header_length(trip) + sizeof trip->headers - sizeof trip->headers.words;
    u32 length = trip->length < most ? trip->length : most;
    void *start = (void *)(long)skb->data + (at ? ETH_HLEN : 0), *end = (void *)(long)skb->data_end;
    if (!(end - start >= length ? copy_headers(start, end, trip, false) : move_headers(skb, trip, length, false)))
        return FOR_WORKER;
    trip->is_decrypted = settings->has_tunnels && hook == HOOK_INGRESS && is_decrypted(skb, trip);
    enum fate fate = carry(trip);
    if (fate != CARRIED)
        return fate;
    u32 snap = wanted_snap();
    if (snap)
        sample_skb(skb, trip, snap - ETH_HLEN < trip->ip_length ? snap - ETH_HLEN : trip->ip_length);
    return store_headers(skb, trip) ? leave(skb, trip, settings->host_port) : lose(LOSS_NOT_CARRIED, TC_ACT_SHOT);
}
