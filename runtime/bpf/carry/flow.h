// Applies a worker's last decision to the next packet of its flow, while that decision's stamp holds. It decides nothing.
//
// 1. The packet must be plain TCP or UDP with a hop to spare. A SYN, a reset, ICMP, SCTP, a fragment and a packet with
//    IP options go to a worker.
// 2. Its record must have its tuple, and the shortcut its arrival and a stamp that the bank still has. Its segments
//    must fit the hop's MTU, and the flow must not have expired.
// 3. The flow's phase, time and sequence numbers move on as they would in a worker. The programs know only the
//    ordinary steps: the rest of a handshake, FINs, and UDP's first exchanges. The worker that opens a flow writes the
//    reply's shortcut too, so a short connection meets a worker once.
// 4. The headers are rewritten, and the packet is counted as its segments.
#pragma once

#include "counts.h"
#include "holds.h"
#include "phase.h"
#include "rewrite.h"

// Keeps the loads before it ahead of those after it. BPF has no fence, but an atomic that returns a value is one.
INLINE void order_loads(void)
{
    u64 any = 0;
    if (LOADS_MAY_PASS)
        __sync_val_compare_and_swap(&any, 0, 1);
}

// Where the bank of the trip's shortcut starts.
INLINE u32 bank_of(const struct trip *trip)
{
    return (FIELD(FIELD(trip->shortcut, SHORTCUT_STAMP), STAMP_EPOCH) - 1) * BANK_WORDS;
}

// Copies the shortcut's hop and links from its bank into the trip, and says whether the shortcut holds for this packet.
// The dataplane's `banks.rs` writes what this reads.
INLINE bool follow_shortcut(struct trip *trip)
{
    u64 shortcut = trip->shortcut, stamp = FIELD(shortcut, SHORTCUT_STAMP), counter = FIELD(shortcut, SHORTCUT_COUNTER);
    if (!(stamp & STAMP_EPOCH))
        return false;
    u32 bank = bank_of(trip);
    volatile u64 *head = words_at(&banks, bank + BANK_HEAD, 1);
    if (!head || !((trip->head = *head) & HEAD_OPEN))
        return false;
    order_loads();
    volatile u64 *stamps = words_at(&banks, bank + BANK_STAMPS + counter / 4, 1);
    if (!stamps || (u16)(*stamps >> 16 * (counter % 4)) != stamp)
        return false;
    volatile u64 *in = words_at(&banks, bank + BANK_LINKS + 2 * in_link(trip), 2);
    volatile u64 *hop = words_at(&banks, bank + BANK_HOPS + 4 * FIELD(shortcut, SHORTCUT_HOP), 4);
    if (!in || !hop)
        return false;
    trip->in = in[0];
    bool via_kernel = FIELD(shortcut, SHORTCUT_ARRIVAL) & ARRIVAL_VIA_KERNEL;
    if (trip->came_by != (in_link(trip) ? FIELD(trip->in, LINK_INDEX) : 0) ||
        via_kernel != (trip->hook != HOOK_INGRESS || trip->is_decrypted) ||
        trip->in & LINK_UNCARRIED || (trip->is_xdp && trip->to_mac != in[1]))
        return false;
#pragma unroll
    for (int n = 0; n < 4; n++)
        trip->hop[n] = hop[n];
    volatile u64 *out = words_at(&banks, bank + BANK_LINKS + 2 * FIELD(trip->hop[0], HOP_LINK), 2);
    if (!out)
        return false;
    trip->out[0] = out[0];
    trip->out[1] = out[1];
    return largest_segment(trip) <= FIELD(trip->hop[0], HOP_MTU);
}

// Gives the first word the time, if the flow has changed or its time is stale. `false` if the flow has expired.
INLINE bool touch(const struct settings *settings, const struct trip *trip, u64 old, u64 *new)
{
    volatile u64 *lifetime = words_at(&banks, bank_of(trip) + BANK_LIFETIMES + FIELD(old, TIMEOUT_CLASS), 1);
    u64 now = coarse_time(settings) / (TICK_MILLIS * 1000000ull);
    int idle = FIELD(PLACED(now + CLOCK_LEAD, META_LAST_SEEN) - (old & META_LAST_SEEN), META_LAST_SEEN) - CLOCK_LEAD;
    if (!lifetime || idle > (int)FIELD(*lifetime, LIFETIME_LIMIT))
        return false;
    if (*new != old || idle > (int)FIELD(*lifetime, LIFETIME_SLACK))
        *new = (*new & ~META_LAST_SEEN) | PLACED(now, META_LAST_SEEN);
    return true;
}

// Whether the record has the packet's tuple. The packet leaves as the other direction's, reversed.
INLINE bool read_tuples(const struct trip *trip, volatile u64 *record, u32 id, struct translation *to)
{
    const struct headers *h = &trip->headers;
    u32 side = trip->is_reply & 1;
    u64 ports = record[RECORD_PORTS];
    u32 own = ports >> 32 * side, other = ports >> 32 * (side ^ 1);
    // The reply undoes what the forward direction did, and one's complement negation flips every bit.
    u32 deltas = record[RECORD_DELTAS] ^ -side;
    to->ports = other << 16 | other >> 16;
    to->ip_delta = deltas;
    to->transport_delta = deltas >> 16;
    if (!trip->v6) {
        u64 theirs = record[RECORD_ADDRESSES + (side ^ 1)];
        to->addresses[3] = theirs << 32 | theirs >> 32;
        return own == h->ports && record[RECORD_ADDRESSES + side] == h->words[4];
    }
    volatile u64 *wide = late_words_at(LATE_ADDRESSES, id * LINE_WORDS, LINE_WORDS);
    if (!wide)
        return false;
    u64 differences = own ^ h->ports;
#pragma unroll
    for (int n = 0; n < 4; n++) {
        differences |= wide[4 * side + n] ^ h->words[1 + n];
        to->addresses[n ^ 2] = wide[4 * (side ^ 1) + n];
    }
    return !differences;
}

// XDP sends a frame only to a neighbour whose MAC is known, and would lose a checksum that is left to a device.
INLINE bool can_leave_by_xdp(const struct trip *trip)
{
    return trip->hop[1] && trip->out[0] & LINK_SENDS_XDP && !trip->is_split && !trip->may_be_unfinished;
}

#define CARRY_ATTEMPTS 3

// All of it is one function, since a return costs as much as fifty instructions where the kernel guards against SRSO.
VERIFIED_ONCE int attempt(struct trip *trip)
{
    const struct settings *settings = get_settings();
    if (!settings || !trip || !measure(trip))
        return FOR_WORKER;
    const struct headers *h = &trip->headers;
    u64 hash = hash_words(settings, trip->v6 ? squeeze(settings, &h->words[1], &h->words[3]) : h->words[4],
                          h->ports | (u64)(trip->is_tcp ? IPPROTO_TCP : IPPROTO_UDP) << 32);
    // Read now, so that its cache miss overlaps with the index's.
    trip->hold = trip->is_tcp ? 0 : read_hold(hash);
    u64 slot = find_slot(hash, settings->buckets);
    u32 id = FIELD(slot, SLOT_RECORD), side = FIELD(slot, SLOT_DIRECTION);
    volatile u64 *record = slot ? bpf_map_lookup_elem(&records, &id) : 0;
    if (!record || (side && trip->is_before_bridging) || (trip->is_decrypted && slot & SLOT_AFTER_ROUTING) ||
        (trip->hook != HOOK_INGRESS && slot & SLOT_BEFORE_ROUTING))
        return FOR_WORKER;
    trip->is_reply = side;

    u64 meta = record[RECORD_META];
    order_loads();
    u64 kind = LIFE_LIVE | PLACED(trip->v6, META_V6) | PLACED(trip->is_tcp ? PROTOCOL_TCP : PROTOCOL_UDP, META_PROTOCOL);
    struct translation to = {};
    if ((meta & (META_LIFE | META_V6 | META_PROTOCOL)) != kind || !read_tuples(trip, record, id, &to))
        return FOR_WORKER;
    trip->shortcut = record[RECORD_SHORTCUTS + side];
    u64 sequences = record[RECORD_SEQUENCES];
    struct progress progress = {meta, sequences >> 32 * side, sequences >> 32 * (side ^ 1)};
    if (!follow_shortcut(trip) || !observe(&progress, trip) || !touch(settings, trip, meta, &progress.meta))
        return FOR_WORKER;
    if (settings->wants_closes && FIELD(progress.meta, META_PHASE) == PHASE_CLOSED && FIELD(meta, META_PHASE) != PHASE_CLOSED &&
        has_sockets())
        return FOR_WORKER;
    trip->is_masqueraded = meta & FLAG_EGRESS && !side;
    if (trip->is_masqueraded && trip->leaves_by != FIELD(trip->out[0], LINK_INDEX))
        return FOR_WORKER;
    // Direct server return translates nothing, which adds one of the two zeros to each sum.
    if (meta & FLAG_DIRECT)
        to = (struct translation){{h->words[1], h->words[2], h->words[3], h->words[4]}, h->ports, 0xffff, 0xffff};
    if (trip->is_tcp && h->tcp.flags & TCP_SYN && !limit_mss(trip, &to))
        return FOR_WORKER;
    if (is_held(trip->hold, hash))
        return HELD_BACK;
    trip->may_be_unfinished = (!trip->is_xdp || trip->in & LINK_VIRTUAL) && may_be_unfinished(trip);
    if (trip->is_xdp && !can_leave_by_xdp(trip))
        return FOR_TC;

    // Either the second look at the first word, or the swap, shows that all of the above was one flow's.
    order_loads();
    volatile u64 *first = &record[RECORD_META];
    if ((progress.meta == meta ? *first : __sync_val_compare_and_swap(first, meta, progress.meta)) != meta)
        return RACED;
    u64 advanced = (u64)progress.own << 32 * side | (u64)progress.other << 32 * (side ^ 1);
    if (advanced != sequences)
        __sync_val_compare_and_swap(&record[RECORD_SEQUENCES], sequences, advanced);

    // One pass through the gateway costs one hop, also where the kernel forwards the packet before or after us.
    to.lowers_ttl = !(trip->hook != HOOK_INGRESS && trip->came_by) && !(trip->hop[0] & HOP_FORWARDED);
    rewrite(trip, &to);
    count(settings, trip, id);
    return CARRIED;
}

// If the packet is carried, its flow has taken note of it, and the trip has its new headers and its hop.
INLINE enum fate carry(struct trip *trip)
{
#pragma nounroll
    for (int n = 0; n < CARRY_ATTEMPTS; n++) {
        int fate = attempt(trip);
        if (fate != RACED)
            return fate;
    }
    return FOR_WORKER;
}
