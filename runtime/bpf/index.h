// Looks an address up in the maps, and a tuple in the flow index, as the dataplane's `conntrack/key.rs` and `index.rs` do.
#pragma once

#include "parse.h"

INLINE u64 nh(u64 word, u64 key)
{
    return (u64)((u32)word + (u32)key) * ((u32)(word >> 32) + (u32)(key >> 32));
}

// Squeezes two IPv6 addresses into one word, which is what two IPv4 addresses take.
INLINE u64 squeeze(const struct settings *settings, const u64 *src, const u64 *dst)
{
    const u64 *key = settings->key;
    return nh(src[0], key[0]) + nh(src[1], key[1]) + nh(dst[0], key[2]) + nh(dst[1], key[3]);
}

INLINE u64 hash_words(const struct settings *settings, u64 addresses, u64 rest)
{
    const u64 *key = settings->key;
    u64 x = (addresses ^ key[4]) * key[5];
    x = ((x ^ x >> 32) + rest) * key[6];
    return (x ^ x >> 32) * HASH_LAST_FACTOR;
}

INLINE u64 hash(const struct settings *settings, const union address *src, const union address *dst, bool v6, u64 rest)
{
    return hash_words(settings, v6 ? squeeze(settings, src->halves, dst->halves) : src->words[3] | (u64)dst->words[3] << 32,
                      rest);
}

INLINE u64 hash_flow(const struct settings *settings, const struct packet *packet)
{
    return hash(settings, &packet->src, &packet->dst, packet->v6, packet->ports | (u64)packet->protocol << 32);
}

// The hash of the packet's answers.
INLINE u64 hash_answer(const struct settings *settings, const struct packet *packet)
{
    u32 ports = packet->ports << 16 | packet->ports >> 16;
    return hash(settings, &packet->dst, &packet->src, packet->v6, ports | (u64)packet->protocol << 32);
}

INLINE u32 find_address(void *map, const union address *address, u16 port, u8 protocol)
{
    struct frontend key = {.address = *address, .port = port, .protocol = protocol};
    const u32 *flags = bpf_map_lookup_elem(map, &key);
    return flags ? *flags : 0;
}
#define find_frontend(...) find_address(&frontends, __VA_ARGS__)

INLINE u32 find_prefix(void *map, u32 scope, const union address *address)
{
    struct range key = {.prefix_length = 32 + 128, .scope = scope};
    __builtin_memcpy(key.address, address, sizeof key.address);
    const u32 *value = bpf_map_lookup_elem(map, &key);
    return value ? *value : 0;
}
#define find_range(...) find_prefix(&ranges, __VA_ARGS__)

// `search_bucket` returns this if the bucket has overflowed into the next. No slot is this, as every tag has `HASH_TAKEN`.
#define LOOK_FURTHER 1

INLINE u64 search_bucket(u32 at, u32 tag)
{
    const volatile struct bucket *bucket = bpf_map_lookup_elem(&flow_index, &at);
    if (!bucket)
        return 0;
#pragma unroll
    for (int n = 0; n < BUCKET_SLOTS; n++) {
        u64 slot = bucket->slots[n];
        if (FIELD(slot, SLOT_TAG) == tag)
            return slot;
    }
    return bucket->control & BUCKET_OVERFLOW ? LOOK_FURTHER : 0;
}

VERIFIED_ONCE u64 search_further(u32 home, u32 tag, u32 buckets)
{
#pragma nounroll
    for (int probe = 1; probe < MAX_PROBES; probe++) {
        u64 slot = search_bucket((home + probe) % buckets, tag);
        if (slot != LOOK_FURTHER)
            return slot;
    }
    return 0;
}

// The first slot with the hash's 31-bit tag, or zero. Once in a while it is another tuple's.
INLINE u64 find_slot(u64 hash, u32 buckets)
{
    u32 home = (hash >> 32) * buckets >> 32, tag = (u32)hash | HASH_TAKEN;
    u64 slot = search_bucket(home, tag);
    return slot == LOOK_FURTHER ? search_further(home, tag, buckets) : slot;
}
