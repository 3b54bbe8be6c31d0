// Keeps a UDP flow in order: while one of its datagrams is with a worker, the next follow it there. The worker counts
// them off again, in the dataplane's `carried.rs`.
#pragma once

#include "../maps.h"

// About 10 ms. It ends a hold whose packets were lost, and that of a flow which never lets its worker catch up.
#define LONGEST_HOLD 10000
#define HOLD_ATTEMPTS 4

INLINE volatile u64 *hold_of(u64 hash)
{
    return words_at(&holds, (hash >> 32) % HOLDS, 1);
}

INLINE u32 hold_time(void)
{
    return bpf_ktime_get_ns() >> 10;
}

INLINE bool is_pending(u64 hold, u64 hash)
{
    return hold & HOLD_PENDING && !((hold ^ hash) & HOLD_TAG);
}

INLINE bool is_in_time(u64 hold, u32 now)
{
    return (u32)FIELD(hold, HOLD_UNTIL) - now <= LONGEST_HOLD;
}

INLINE u64 read_hold(u64 hash)
{
    volatile u64 *word = hold_of(hash);
    return word ? *word : 0;
}

INLINE bool is_held(u64 hold, u64 hash)
{
    return is_pending(hold, hash) && is_in_time(hold, hold_time()) && has_sockets();
}

// Notes datagrams that go to a worker. Those that only follow others do not prolong the hold.
VERIFIED_ONCE int hold(u64 hash, u32 datagrams, int only_follow)
{
    volatile u64 *word = hold_of(hash);
    for (int attempt = 0; word && attempt < HOLD_ATTEMPTS; attempt++) {
        u64 old = *word;
        u32 now = hold_time();
        bool goes_on = is_pending(old, hash) && is_in_time(old, now);
        u64 new = (hash & HOLD_TAG) | PLACED((goes_on ? FIELD(old, HOLD_PENDING) : 0) + datagrams, HOLD_PENDING) |
                  (goes_on && only_follow ? old & HOLD_UNTIL : PLACED(now + LONGEST_HOLD, HOLD_UNTIL));
        if (__sync_val_compare_and_swap(word, old, new) == old)
            break;
    }
    return 0;
}
