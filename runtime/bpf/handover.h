// Tells the next dpd what only these programs know. `src/steering/handover.rs` asks.
//
// Opening another process's map takes CAP_SYS_ADMIN, so the answer goes into the frame that brought the question.
#pragma once

#include "maps.h"

struct page {
    struct __sk_buff *skb;
    u32 skip, offset;
};

INLINE long write_entry(struct page *page, const void *entry, u32 size)
{
    if (page->skip) {
        page->skip--;
        return 0;
    }
    if (bpf_skb_store_bytes(page->skb, page->offset, entry, size, 0))
        return 1;
    page->offset += size;
    return 0;
}

static long write_inbound(void *map, const u64 *hash, const u64 *seen, struct page *page)
{
    u64 entry[2] = {*hash, *seen};
    return write_entry(page, entry, sizeof entry);
}

static long write_frontend(void *map, const struct frontend *key, const u32 *flags, struct page *page)
{
    struct {
        struct frontend key;
        u64 flags;
    } entry = {*key, *flags};
    return write_entry(page, &entry, sizeof entry);
}

// Each fills the frame with as many entries of its map as fit, leaving out the first `skip`. Inlined, the two would
// share one call, which older verifiers refuse. The frame is made linear first, so that a store fails only at its end.
static __attribute__((noinline)) int recall_inbound(struct __sk_buff *skb, u32 skip)
{
    if (bpf_skb_pull_data(skb, skb->len))
        return TC_ACT_SHOT;
    bpf_for_each_map_elem(&inbound, write_inbound, &(struct page){skb, skip, ETH_HLEN}, 0);
    return TC_ACT_OK;
}

static __attribute__((noinline)) int recall_frontends(struct __sk_buff *skb, u32 skip)
{
    if (bpf_skb_pull_data(skb, skb->len))
        return TC_ACT_SHOT;
    bpf_for_each_map_elem(&frontends, write_frontend, &(struct page){skb, skip, ETH_HLEN}, 0);
    return TC_ACT_OK;
}
