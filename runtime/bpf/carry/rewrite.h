// Gives a packet's headers their translation, byte for byte as the dataplane's `packet/rewrite.rs` does.
#pragma once

#include "trip.h"

#define TCP_OPTION_MSS 2
// What one hop less adds to the IPv4 header's sum.
#define ONE_HOP_LESS 0xfffe

// A packet's addresses and ports as it leaves, and what they add to the sums.
struct translation {
    u64 addresses[4];
    u32 ports;
    u16 ip_delta, transport_delta;
    // The MSS that a SYN must be lowered to, or zero.
    u16 mss;
    u8 lowers_ttl;
};

// Finds whether a SYN's MSS is too large for the links. `false` if that takes a worker, who reads all the options.
INLINE bool limit_mss(const struct trip *trip, struct translation *to)
{
    const struct headers *h = &trip->headers;
    bool is_clamped = trip->head & HEAD_CLAMPS_MSS || trip->hook == HOOK_LOOPBACK || !FIELD(trip->hop[0], HOP_LINK);
    if (!is_clamped || h->tcp.offset >> 4 == TCP_LENGTH / 4)
        return true;
    // The MTU of the link that the kernel forwards it to counts too.
    if (h->tcp.option != TCP_OPTION_MSS || h->tcp.option_length != 4 || trip->hop[0] & HOP_FORWARDED)
        return false;
    int in = FIELD(trip->in, LINK_MTU), out = FIELD(trip->hop[0], HOP_MTU);
    int most = (in < out ? in : out) - ip_header_length(trip) - TCP_LENGTH;
    to->mss = BE16(h->tcp.mss) > most ? most : 0;
    return most > 0;
}

INLINE void rewrite(struct trip *trip, const struct translation *to)
{
    struct headers *h = &trip->headers;
    h->words[4] = to->addresses[3];
    h->ports = to->ports;
    if (trip->v6) {
        __builtin_memcpy(&h->words[1], to->addresses, 3 * sizeof(u64));
        h->v6.hop_limit -= to->lowers_ttl;
    } else {
        h->v4.ttl -= to->lowers_ttl;
        h->v4.check = moved(moved(h->v4.check, to->ip_delta), to->lowers_ttl ? ONE_HOP_LESS : 0);
    }
    u16 mss_delta = 0;
    if (to->mss) {
        mss_delta = add(BE16(to->mss), (u16)~h->tcp.mss);
        h->tcp.mss = BE16(to->mss);
    }
    u16 check = trip->old_check = trip->is_tcp ? h->tcp.check : h->udp.check;
    if (trip->may_be_unfinished) {
        trip->address_delta = to->ip_delta;
        trip->transport_delta = add(add(to->transport_delta, (u16)~to->ip_delta), mss_delta);
        check = add(check, to->ip_delta);
    } else if (trip->is_tcp) {
        check = moved(moved(check, to->transport_delta), mss_delta);
    } else if (check) {
        check = add(check, (u16)~to->transport_delta);
    }
    if (trip->is_tcp)
        h->tcp.check = check;
    else
        h->udp.check = check;
}
