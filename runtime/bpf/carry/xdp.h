// Carries an XDP frame from one driver to the next.
#pragma once

#include "flow.h"
#include "samples.h"

#define WORDS_OF(bytes) ((bytes) / sizeof(u32))

INLINE void copy_words(u32 *frame, u32 *copy, u32 from, u32 to, bool is_store)
{
#pragma unroll
    for (u32 n = from; n < to; n++)
        *(is_store ? &frame[n] : &copy[n]) = is_store ? copy[n] : frame[n];
}

// Copies as much of the headers as the frame has, after an IP header of `ip` words. `false` if that is less than UDP's.
INLINE bool copy_from(const struct xdp_md *context, u32 *copy, u32 ip, bool is_store)
{
    u32 *frame = (void *)(long)context->data + ETH_HLEN, *end = (void *)(long)context->data_end;
    u32 udp = ip + WORDS_OF(UDP_LENGTH), tcp = ip + WORDS_OF(TCP_LENGTH);
    if (frame + udp > end)
        return false;
    copy_words(frame, copy, 0, udp, is_store);
    if (frame + tcp <= end)
        copy_words(frame, copy, udp, tcp, is_store);
    if (frame + tcp + 1 <= end)
        copy_words(frame, copy, tcp, tcp + 1, is_store);
    return true;
}

INLINE bool copy_frame_headers(const struct xdp_md *context, struct trip *trip, bool is_store)
{
    return trip->v6 ? copy_from(context, (u32 *)&trip->headers.v6, WORDS_OF(sizeof(struct ipv6hdr)), is_store)
                    : copy_from(context, (u32 *)&trip->headers.v4, WORDS_OF(sizeof(struct iphdr)), is_store);
}

VERIFIED_ONCE int sample_frame(struct xdp_md *context, const struct trip *trip, u64 length)
{
    struct sample *sample = get_draft();
    if (!sample || !trip || length < 1 || length > MAX_SNAP)
        return 0;
    return bpf_xdp_load_bytes(context, 0, sample->before, length) ? 0 : send_sample(trip, length);
}

// The frame's `enum fate`. If it is carried, the hook is to return XDP_REDIRECT.
VERIFIED_ONCE int carry_frame(struct xdp_md *context)
{
    u16 *ethernet = (void *)(long)context->data;
    void *end = (void *)(long)context->data_end;
    if ((void *)ethernet + ETH_HLEN > end || (ethernet[6] != BE16(ETH_P_IP) && ethernet[6] != BE16(ETH_P_IPV6)))
        return FOR_WORKER;
    u32 length = bpf_xdp_get_buff_len(context);
    struct trip trip = {
        .length = length - ETH_HLEN,
        .came_by = context->ingress_ifindex,
        .hook = HOOK_INGRESS,
        .v6 = ethernet[6] == BE16(ETH_P_IPV6),
        .is_xdp = true,
        .is_split = length != end - (void *)ethernet,
        .to_mac = *(u32 *)ethernet | (u64)ethernet[2] << 32,
    };
    if (!copy_frame_headers(context, &trip, false))
        return FOR_WORKER;
    enum fate fate = carry(&trip);
    if (fate != CARRIED)
        return fate;
    u32 snap = wanted_snap();
    if (snap)
        sample_frame(context, &trip, snap < ETH_HLEN + trip.ip_length ? snap : ETH_HLEN + trip.ip_length);
    copy_frame_headers(context, &trip, true);
    ethernet = (void *)(long)context->data;
    if ((void *)ethernet + ETH_HLEN <= (void *)(long)context->data_end) {
        __builtin_memcpy(ethernet, &trip.hop[1], ETH_ALEN);
        __builtin_memcpy(ethernet + ETH_ALEN / 2, &trip.out[1], ETH_ALEN);
    }
    bpf_redirect(FIELD(trip.out[0], LINK_INDEX), 0);
    return CARRIED;
}
