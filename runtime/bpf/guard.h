// Takes what a restricted or blocked client sends to a pod's own address, or to another Node's node port. The
// dataplane's `decide/pods.rs` judges it.
#pragma once

#include "bystanders.h"

INLINE bool is_hosts(const union address *address)
{
    return find_frontend(address, 0, 0) & ADDRESS_LOCAL || find_range(0, address) == RANGE_HOST;
}

// The flags of the node port that has the packet's destination port.
INLINE u32 find_node_port(const struct packet *packet)
{
    union address unspecified = {.words[2] = packet->v6 ? 0 : MAPPED_PREFIX};
    return find_frontend(&unspecified, packet->ports >> 16, packet->protocol);
}

// Of a Node's address, only its endpoints and its node ports are guarded.
INLINE bool is_to_guarded_port(const struct packet *packet)
{
    return find_address(&endpoints, &packet->dst, packet->ports >> 16, packet->protocol) ||
           (find_prefix(&guarded, SCOPE_NODES, &packet->dst) && find_node_port(packet));
}

// For a packet that has come in on `link`, and has no flow.
VERIFIED_ONCE int is_to_guarded_pod(u32 link, const struct packet *packet)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet)
        return false;
    if (!find_prefix(&guarded, link, &packet->src) && !find_prefix(&guarded, SCOPE_ANY_LINK, &packet->src) &&
        !find_prefix(&guarded, SCOPE_BLOCKED, &packet->src))
        return false;
    bool has_ports = packet->body == BODY_PORTS;
    if (!find_prefix(&guarded, SCOPE_PODS, &packet->dst) && !find_address(&endpoints, &packet->dst, 0, 0) &&
        !(has_ports && is_to_guarded_port(packet)))
        return false;
    if (is_hosts(&packet->dst))
        return false;
    return !has_ports || opens(packet) ||
           !(find_bystander(hash_answer(settings, packet), bystanders_time(settings)) & BYSTANDER_OPENER);
}

// What goes into an IPsec tunnel is encrypted by the time it leaves, so it is noted as it comes in.
VERIFIED_ONCE int note_before_tunnel(const struct packet *packet)
{
    const struct settings *settings = get_settings();
    if (!settings || !packet || packet->body != BODY_PORTS || !find_prefix(&tunnels, 0, &packet->dst))
        return 0;
    u64 old = find_bystander(hash_flow(settings, packet), bystanders_time(settings));
    note_bystander(settings, packet, old, old && !opens(packet), old & BYSTANDER_LINK);
    return 0;
}
