// Carries an XDP frame from one driver to the next.
#pragma once

#include "flow.h"
#include "samples.h"

INLINE bool copy_frame_headers(const struct xdp_md *context, struct trip *trip, bool is_store)
{
    return copy_headers((void *)(long)context->data + ETH_HLEN, (void *)(long)context->data_end, trip, is_store);
}

VERIFIED_ONCE int sample_frame(struct xdp_md *context, const struct trip *trip, u64 length)
{
    struct sample *sample = get_draft();
    if (!sample || !trip || !is_bounded(&length, MAX_SNAP))
        return 0;
    return bpf_xdp_load_bytes(context, 0, sample->before, length) ? 0 : send_sample(trip, length);
}

// The hook's action for a frame that is carried; else its `enum fate`.
INLINE int carry_frame(struct xdp_md *context)
{
    struct trip *trip = get_trip();
    u16 *ethernet = (void *)(long)context->data;
    void *end = (void *)(long)context->data_end;
    if (!trip || (void *)ethernet + ETH_HLEN > end || !is_ip(ethernet[ETH_ALEN]))
        return FOR_WORKER;
    trip->length = end - (void *)ethernet - ETH_HLEN;
    trip->gso_size = trip->gso_segs = trip->leaves_by = trip->is_before_bridging = trip->is_decrypted = 0;
    trip->came_by = context->ingress_ifindex;
    trip->hook = HOOK_INGRESS;
    trip->v6 = ethernet[ETH_ALEN] == BE16(ETH_P_IPV6);
    trip->is_xdp = true;
    trip->to_mac = *(u32 *)ethernet | (u64)ethernet[2] << 32;
    if (!copy_frame_headers(context, trip, false))
        return FOR_WORKER;
    trip->is_split = claimed_length(trip) > trip->length;
    if (trip->is_split)
        trip->length = bpf_xdp_get_buff_len(context) - ETH_HLEN;
    enum fate fate = carry(trip);
    if (fate != CARRIED)
        return fate;
    u32 snap = wanted_snap();
    if (snap)
        sample_frame(context, trip, snap < ETH_HLEN + trip->ip_length ? snap : ETH_HLEN + trip->ip_length);
    copy_frame_headers(context, trip, true);
    u32 *macs = (void *)(long)context->data;
    if ((void *)macs + ETH_HLEN <= (void *)(long)context->data_end) {
        macs[0] = trip->hop[1];
        macs[1] = trip->hop[1] >> 32 | trip->out[1] << 16;
        macs[2] = trip->out[1] >> 16;
    }
    return bpf_redirect(FIELD(trip->out[0], LINK_INDEX), 0);
}
