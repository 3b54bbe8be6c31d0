// Keeps a flood from filling the workers' rings, where it would crowd out the first packets of everybody else.
//
// The dataplane's `carried.rs` has the workers' side. CPUs that race for a count only let a few more packets through.
#pragma once

#include "classify.h"

// Whether a packet of ours that came by this link is to be dropped here. If not, it is counted.
VERIFIED_ONCE int is_shed(const struct packet *packet, u32 ifindex)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet)
        return false;
    bool has_ports = packet->body == BODY_PORTS;
    if (has_ports && find_slot(hash_flow(settings, packet), settings->buckets))
        return false;
    // Only a frontend's own port tells it from its neighbours, or a flood could spread over every count.
    u32 flags = find_frontend(&packet->dst, 0, 0);
    u64 port = has_ports && flags && !(flags & ADDRESS_EXCLUSIVE) ? packet->ports >> 16 : 0;
    u64 place = flags ? hash(settings, &packet->dst, &packet->dst, packet->v6, port | (u64)ifindex << 16)
                      : hash_words(settings, 0, ifindex);
    volatile u64 *round = words_at(&holds, HOLDS_ROUND, 1);
    volatile u64 *queued = words_at(&holds, HOLDS_QUEUED + (place >> 32) % QUEUED_WORDS, 1);
    if (!round || !queued)
        return false;
    u64 now = PLACED(*round, QUEUED_ROUND), old = *queued;
    u64 packets = (old & QUEUED_ROUND) == now ? FIELD(old, QUEUED_PACKETS) : 0;
    if (packets >= MOST_QUEUED)
        return has_sockets();
    *queued = now | (packets + 1);
    return false;
}
