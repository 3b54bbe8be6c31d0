// Tells the next dpd what only these programs know. `src/steering/handover.rs` asks.
//
// Opening another process's map takes CAP_SYS_ADMIN, so the answer goes into the frame that brought the question.
#pragma once

#include "maps.h"

struct page {
    struct __sk_buff *skb;
    u32 skip, offset;
};

static long write_entry(void *map, const u64 *hash, const u64 *seen, struct page *page)
{
    if (page->skip) {
        page->skip--;
        return 0;
    }
    u64 entry[2] = {*hash, *seen};
    if (bpf_skb_store_bytes(page->skb, page->offset, entry, sizeof entry, 0))
        return 1;
    page->offset += sizeof entry;
    return 0;
}

// Fills the frame with as many entries of `inbound` as fit, leaving out the first `skip`.
INLINE int recall_inbound(struct __sk_buff *skb, u32 skip)
{
    struct page page = {skb, skip, ETH_HLEN};
    bpf_for_each_map_elem(&inbound, write_entry, &page, 0);
    return TC_ACT_OK;
}
