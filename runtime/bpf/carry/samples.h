// Copies carried packets for `dpctl trace` and `dpctl capture`. `src/steering/samples.rs` has the same layouts.
#pragma once

#include "counts.h"

LINES(sampling, 1);

struct sample {
    u64 time;
    u32 length, segments;
    u16 in_link, out_link;
    // The start of the frame that leaves. The rest is as in `before`.
    u16 after_length;
    u8 after[ETH_HLEN + sizeof(struct headers) + 4];
    u8 before[MAX_SNAP];
};
MAP(sample_draft, BPF_MAP_TYPE_PERCPU_ARRAY, u32, struct sample, 1, 0);
struct {
    int (*type)[BPF_MAP_TYPE_RINGBUF];
    int (*max_entries)[1 << 16];
} samples SECTION(".maps");

// How many bytes of each frame are wanted; zero if none is.
INLINE u32 wanted_snap(void)
{
    volatile u64 *words = words_at(&sampling, 0, LINE_WORDS);
    const struct settings *settings = words && words[SAMPLING_UNTIL] ? get_settings() : 0;
    return settings && coarse_time(settings) < words[SAMPLING_UNTIL] ? words[SAMPLING_SNAP] : 0;
}

INLINE struct sample *get_draft(void)
{
    u32 only = 0;
    return bpf_map_lookup_elem(&sample_draft, &only);
}

// Sends the draft, whose `before` has `captured` bytes.
VERIFIED_ONCE int send_sample(const struct trip *trip, u64 captured)
{
    const struct settings *settings = get_settings();
    volatile u64 *words = words_at(&sampling, 0, LINE_WORDS);
    struct sample *sample = get_draft();
    if (!settings || !words || !sample || !trip || !is_bounded(&captured, MAX_SNAP) || !is_own_bank(settings, trip))
        return 0;
    sample->time = bpf_ktime_get_ns() + settings->clock_offset;
    sample->length = ETH_HLEN + trip->ip_length;
    sample->segments = trip->segments;
    sample->in_link = in_link(trip);
    sample->out_link = FIELD(trip->hop[0], HOP_LINK);
    sample->after_length = ETH_HLEN + changed_length(trip);
    struct ethhdr *before = (void *)sample->before, *after = (void *)sample->after;
    before->h_proto = after->h_proto = trip->v6 ? BE16(ETH_P_IPV6) : BE16(ETH_P_IP);
    __builtin_memcpy(after->h_dest, &trip->hop[1], ETH_ALEN);
    __builtin_memcpy(after->h_source, &trip->out[1], ETH_ALEN);
    if (trip->v6)
        __builtin_memcpy(after + 1, &trip->headers, sizeof trip->headers);
    else
        __builtin_memcpy(after + 1, &trip->headers.v4, sizeof trip->headers - sizeof trip->headers.unused);
    if (bpf_ringbuf_output(&samples, sample, __builtin_offsetof(struct sample, before) + captured, BPF_RB_NO_WAKEUP))
        __sync_fetch_and_add(&words[SAMPLING_LOST], 1);
    return 0;
}
