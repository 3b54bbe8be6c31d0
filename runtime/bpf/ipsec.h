// Tells which IPsec tunnel a packet came out of. The kernel shows it to tc ingress a second time, once it is decrypted.
#pragma once

#include "parse.h"

// dpd sets it before the programs are loaded. A kernel without IPsec lacks the helper, and is never shown its call.
const volatile bool has_ipsec SECTION(".rodata.ipsec");

// `false` for cleartext. The id is the dataplane's `TunnelId`.
INLINE bool tunnel_of(struct __sk_buff *skb, u32 *id)
{
    struct bpf_xfrm_state state;
    if (!has_ipsec || bpf_skb_get_xfrm_state(skb, 0, &state, sizeof state, 0))
        return false;
    const u32 *peer = state.remote_ipv6;
    *id = state.reqid ?: state.family == AF_INET ? state.remote_ipv4 : peer[0] ^ peer[1] ^ peer[2] ^ peer[3];
    return true;
}

// Whether the packet came out of the tunnel that `source` lies behind.
VERIFIED_ONCE int is_from_its_tunnel(struct __sk_buff *skb, const union address *source)
{
    struct range key = {.prefix_length = 32 + 128};
    u32 id;
    if (!source || !tunnel_of(skb, &id))
        return false;
    __builtin_memcpy(key.address, source, sizeof key.address);
    const u32 *expected = bpf_map_lookup_elem(&tunnels, &key);
    return expected && *expected == id;
}
