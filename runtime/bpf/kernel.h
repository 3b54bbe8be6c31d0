// The few kernel definitions that the steering programs use, so that building them needs no libbpf headers.
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <stdbool.h>

typedef __u8 u8;
typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))
// The verifier checks such a function once, however many paths lead to it.
#define VERIFIED_ONCE __attribute__((noinline))
#define BE16(value) __builtin_bswap16(value)
#define BE32(value) __builtin_bswap32(value)
#define AF_INET 2
#define AF_INET6 10

// libbpf reads a map's definition from the types of these members.
#define MAP_OF(kind, key_type, value_type, entries, flags) \
    struct {                                               \
        int (*type)[kind];                                 \
        int (*max_entries)[entries];                       \
        int (*map_flags)[flags];                           \
        int (*key_size)[sizeof(key_type)];                 \
        int (*value_size)[sizeof(value_type)];             \
    }
#define MAP(name, ...) MAP_OF(__VA_ARGS__) name SECTION(".maps")

#define HELPER(result, name, ...) static result (*const bpf_##name)(__VA_ARGS__) = (void *)BPF_FUNC_##name

HELPER(long, csum_update, struct __sk_buff *skb, u32 sum);
HELPER(long, for_each_map_elem, void *map, void *callback, void *context, u64 flags);
HELPER(u32, get_smp_processor_id, void);
HELPER(u64, ktime_get_coarse_ns, void);
HELPER(u64, ktime_get_ns, void);
HELPER(long, l4_csum_replace, struct __sk_buff *skb, u32 offset, u64 from, u64 to, u64 flags);
HELPER(long, loop, u32 times, void *callback, void *context, u64 flags);
HELPER(void *, map_lookup_elem, void *map, const void *key);
HELPER(long, map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(long, redirect, u32 ifindex, u64 flags);
HELPER(long, redirect_map, void *map, u64 key, u64 flags);
HELPER(long, redirect_neigh, u32 ifindex, void *next_hop, int length, u64 flags);
HELPER(long, ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(long, set_hash, struct __sk_buff *skb, u32 hash);
HELPER(long, skb_change_head, struct __sk_buff *skb, u32 length, u64 flags);
HELPER(long, skb_change_type, struct __sk_buff *skb, u32 type);
HELPER(long, skb_get_xfrm_state, struct __sk_buff *skb, u32 index, void *state, u32 size, u64 flags);
HELPER(long, skb_load_bytes, const struct __sk_buff *skb, u32 offset, void *to, u32 length);
HELPER(long, skb_load_bytes_relative, const struct __sk_buff *skb, u32 offset, void *to, u32 length, u32 start);
HELPER(long, skb_pull_data, struct __sk_buff *skb, u32 length);
HELPER(long, skb_store_bytes, struct __sk_buff *skb, u32 offset, const void *from, u32 length, u64 flags);
HELPER(long, skb_vlan_pop, struct __sk_buff *skb);
HELPER(u64, xdp_get_buff_len, struct xdp_md *context);
HELPER(long, xdp_load_bytes, struct xdp_md *context, u32 offset, void *to, u32 length);
