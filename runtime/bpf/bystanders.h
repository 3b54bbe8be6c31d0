// Remembers the connections that are not ours, by the tuples with which their packets leave.
//
// So no new flow takes such a tuple, the answers to the host are never taken for a node port's, and an egress rule leaves
// alone what was open before it, or was opened from outside. The dataplane's `conntrack/bystanders.rs` reads the words too.
#pragma once

#include "index.h"

LINES(bystanders, BYSTANDERS);

INLINE u64 bystanders_time(const struct settings *settings)
{
    return coarse_time(settings) / (TICK_MILLIS * 1000000ull << SEEN_SHIFT);
}

INLINE u64 age_of(u64 word, u64 now)
{
    return (now + 1 - word) & BYSTANDER_SEEN;
}

INLINE bool is_live(u64 word, u64 now)
{
    u64 state = FIELD(word, BYSTANDER_STATE);
    return state && age_of(word, now) <= (state == STATE_MID_STREAM || state == STATE_PROVEN ? LONG_LIFE : SHORT_LIFE);
}

INLINE volatile u64 *bystanders_line(u64 hash)
{
    return words_at(&bystanders, ((hash >> 32) * BYSTANDERS >> 32) * LINE_WORDS, LINE_WORDS);
}

INLINE u64 link_mark(u32 ifindex)
{
    return PLACED(ifindex % 255 + 1, BYSTANDER_LINK);
}

// The word of the tuple with this hash, or zero.
VERIFIED_ONCE u64 find_bystander(u64 hash, u64 now)
{
    volatile u64 *line = bystanders_line(hash);
    if (!line)
        return 0;
#pragma unroll
    for (int n = 0; n < LINE_WORDS; n++) {
        u64 word = line[n];
        if ((word & BYSTANDER_TAG) == PLACED(hash, BYSTANDER_TAG))
            return is_live(word, now) ? word : 0;
    }
    return 0;
}

// How much a word is worth keeping: nothing if it is dead, and more the further its two ends have got, or else the
// younger it is.
VERIFIED_ONCE u64 worth_of(u64 word, u64 now)
{
    u64 state = FIELD(word, BYSTANDER_STATE);
    u64 rank = state < STATE_PROVEN ? 1 : state == STATE_ANSWERED ? 2 : 3;
    return is_live(word, now) ? rank * (BYSTANDER_SEEN + 1) - age_of(word, now) : 0;
}

// Gives the tuple with this hash these `BYSTANDER_` fields, in its own word or in the one that is worth least.
VERIFIED_ONCE int store_bystander(u64 hash, u64 fields, u64 now)
{
    volatile u64 *line = bystanders_line(hash);
    if (!line)
        return 0;
    u64 tag = PLACED(hash, BYSTANDER_TAG), least = ~0ull;
#pragma unroll
    for (u64 n = 0; n < LINE_WORDS; n++) {
        u64 word = line[n];
        u64 rank = ((word & BYSTANDER_TAG) == tag ? 0 : worth_of(word, now) + 1) * LINE_WORDS + n;
        least = rank < least ? rank : least;
    }
    line[least % LINE_WORDS] = tag | fields | PLACED(now, BYSTANDER_SEEN);
    return 0;
}

// Moves a live bystander to `state` if its present state is `from`. A `from` of zero matches any state.
INLINE void move_bystander(u64 hash, u64 from, u64 state, u64 now)
{
    u64 word = find_bystander(hash, now);
    if (word && (!from || FIELD(word, BYSTANDER_STATE) == from))
        store_bystander(hash, (word & (BYSTANDER_OWN | BYSTANDER_OPENER | BYSTANDER_LINK)) | PLACED(state, BYSTANDER_STATE), now);
}

INLINE bool opens(const struct packet *packet)
{
    return (packet->tcp_flags & (TCP_SYN | TCP_ACK)) == TCP_SYN;
}

// The state after a packet, of a tuple whose word was `old`.
INLINE u64 next_state(const struct packet *packet, u64 old)
{
    u64 state = FIELD(old, BYSTANDER_STATE);
    if (packet->protocol != IPPROTO_TCP)
        return state >= STATE_ANSWERED ? STATE_STREAM : STATE_DATAGRAMS;
    if (packet->tcp_flags & (TCP_FIN | TCP_RST))
        return STATE_CLOSING;
    if (packet->tcp_flags & TCP_SYN)
        return STATE_OPENING;
    return state == STATE_OPENING ? STATE_PROVEN : state ?: STATE_MID_STREAM;
}

// Notes a packet that passes on `link`. `old` is its tuple's word, which `is_known` if it is the same conversation's.
INLINE void note_bystander(const struct settings *settings, const struct packet *packet, u64 old, bool is_known, u64 link)
{
    u64 hash = hash_flow(settings, packet), answer = hash_answer(settings, packet), now = bystanders_time(settings);
    u64 state = next_state(packet, old), marks = old & (BYSTANDER_OWN | BYSTANDER_OPENER);
    // The first answer to a datagram shows that both ends are there, and the packet after it that the asker is too.
    bool is_first_datagram = !old && state == STATE_DATAGRAMS, is_answer = is_first_datagram && find_bystander(answer, now);
    if (!is_known && (packet->protocol != IPPROTO_TCP || opens(packet)))
        marks = (old & BYSTANDER_OPENER) | PLACED(!!(find_frontend(&packet->src, 0, 0) & ADDRESS_LOCAL), BYSTANDER_OWN);
    if (packet->tcp_flags & TCP_SYN)
        marks = (marks & BYSTANDER_OWN) | PLACED(opens(packet), BYSTANDER_OPENER);
    else if (is_first_datagram && !is_answer && !find_slot(answer, settings->buckets))
        marks |= BYSTANDER_OPENER;
    state = is_answer ? STATE_ANSWERED : state;
    u64 fields = marks | link | PLACED(state, BYSTANDER_STATE);
    if ((old & ~BYSTANDER_TAG) != (fields | PLACED(now, BYSTANDER_SEEN)))
        store_bystander(hash, fields, now);
    // The end of a handshake proves both sides, though one may stay silent for long.
    u64 before = is_answer ? STATE_DATAGRAMS : FIELD(old, BYSTANDER_STATE);
    if (state != before && state >= STATE_PROVEN)
        move_bystander(answer, before, state, now);
}
