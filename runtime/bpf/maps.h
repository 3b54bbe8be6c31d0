// What the steering programs are told. `src/steering/maps.rs` has the same layouts.
#pragma once

#include "kernel.h"
// `build.rs` writes it from the dataplane's `layout.rs`.
#include "layout.h"

#define FIELD(word, mask) (((word) & (mask)) >> __builtin_ctzll(mask))
#define PLACED(value, mask) ((u64)(value) << __builtin_ctzll(mask) & (mask))

// An IPv6 address, or an IPv4 one in its mapped form, in network order.
union address {
    u64 halves[2];
    u32 words[4];
};

struct settings {
    u64 key[8];
    u32 buckets;
    u32 host_port;
    u32 has_egress_rules;
    u32 has_tunnels;
    // What this run writes into its banks; zero if the workers carry everything.
    u32 run;
    // How many CPUs have a stripe of `counts` to themselves. All others share the one after those.
    u32 stripes;
    // The nanoseconds by which dpd's monotonic clock is ahead of the kernel's, in a time namespace.
    u64 clock_offset;
    // The ports that take TFTP requests, in network order, and then zeros.
    u16 tftp_ports[TFTP_PORTS];
    // The workers are to see the segment that closes a connection.
    u16 wants_closes;
    // Each flow's packets are counted in `LATE_TALLIES`.
    u16 keeps_tallies;
    // Somebody is blocked, or under `access`.
    u32 restricts;
};

// What memory that is shared with dpd is made of.
struct line {
    u64 words[LINE_WORDS];
};

// One line of the dataplane's flow index; see `conntrack/index.rs`. The bitmap of direct repliers follows the buckets.
struct bucket {
    u64 slots[BUCKET_SLOTS];
    u64 control;
};
_Static_assert(sizeof(struct bucket) == 8 * LINE_WORDS, "a bucket is one line");
#define REPLIER_BITS (REPLIER_LINES * 512)

struct link {
    u8 mac[ETH_ALEN];
    u8 header_length;
    u8 flags;
    // Where its queues start in `sockets`. The host port's start at zero.
    u32 first_socket;
    // The link that its packets count as coming in on: itself, or the one above it. Zero if that cannot be told.
    u32 owner;
};
#define SOCKET_PLACES (SOCKET_LINKS * QUEUES_PER_LINK)

// What a zero-copy socket may take; see `src/steering/allowance.rs`. Only its queue's softirq counts here.
struct __attribute__((aligned(64))) allowance {
    u32 applies;
    volatile u32 until;
    u32 taken;
    u64 refused;
};

// With protocol and port zero, the entry is about the address itself. A node port has the unspecified address, and is
// exclusive if it is guarded on all of the host's addresses.
struct frontend {
    union address address;
    u16 port;
    u16 protocol;
    u32 zero;
};

// The scope is zero for the service ranges and the host's own, an interface index for the sources of its egress rules,
// or a rule's own scope, which is the value of those entries, for the destinations that it leaves alone.
struct range {
    u32 prefix_length;
    u32 scope;
    u32 address[4];
};

MAP(settings, BPF_MAP_TYPE_ARRAY, u32, struct settings, 1, 0);
MAP(flow_index, BPF_MAP_TYPE_ARRAY, u32, struct bucket, 1, BPF_F_MMAPABLE);
MAP(sockets, BPF_MAP_TYPE_XSKMAP, u32, u32, SOCKET_PLACES, 0);
MAP(allowances, BPF_MAP_TYPE_ARRAY, u32, struct allowance, SOCKET_PLACES, BPF_F_MMAPABLE);
MAP(links, BPF_MAP_TYPE_HASH, u32, struct link, 16384, BPF_F_NO_PREALLOC);
MAP(frontends, BPF_MAP_TYPE_HASH, struct frontend, u32, 262144, BPF_F_NO_PREALLOC);
MAP(ranges, BPF_MAP_TYPE_LPM_TRIE, struct range, u32, 65536, BPF_F_NO_PREALLOC);
// The scope is the index of the link that restricted sources come by, or one of the `SCOPE_` numbers.
MAP(guarded, BPF_MAP_TYPE_LPM_TRIE, struct range, u32, 262144, BPF_F_NO_PREALLOC);
// The pods outside the pods' ranges, while somebody is restricted.
MAP(endpoints, BPF_MAP_TYPE_HASH, struct frontend, u32, 262144, BPF_F_NO_PREALLOC);
// The IPsec tunnel that each source lies behind, in scope zero.
MAP(tunnels, BPF_MAP_TYPE_LPM_TRIE, struct range, u32, 262144, BPF_F_NO_PREALLOC);
// The IPv6 gateways, by the numbers that stand for them in an order.
MAP(gateways, BPF_MAP_TYPE_HASH, u32, union address, 65536, BPF_F_NO_PREALLOC);
// Packets of ours that were dropped here, by cause.
MAP(losses, BPF_MAP_TYPE_ARRAY, u32, u64, LOSSES, 0);

// For carrying open flows. dpd gives the first three their sizes, and `layout.h` says what they hold.
#define LINES(name, count) MAP(name, BPF_MAP_TYPE_ARRAY, u32, struct line, count, BPF_F_MMAPABLE)
LINES(records, 1);
LINES(banks, 1);
LINES(counts, 1);
LINES(holds, (HOLDS_QUEUED + QUEUED_WORDS) / LINE_WORDS);
// Arrays that dpd makes only once they are needed.
struct {
    int (*type)[BPF_MAP_TYPE_ARRAY_OF_MAPS];
    int (*max_entries)[LATE_CHUNKS + CHUNKS];
    int (*key_size)[sizeof(u32)];
    MAP_OF(BPF_MAP_TYPE_ARRAY, u32, struct line, 1, BPF_F_MMAPABLE | BPF_F_INNER_MAP) * values[];
} late_arrays SECTION(".maps");

// The programs' own memory, by hash: when each was last seen. An arrival becomes an inbound conversation once the
// firewall has let it through. `arrivals` also leads from each tag to its hash.
MAP(arrivals, BPF_MAP_TYPE_LRU_HASH, u64, u64, 16384, 0);
MAP(inbound, BPF_MAP_TYPE_LRU_HASH, u64, u64, 65536, 0);
MAP(datagrams, BPF_MAP_TYPE_LRU_HASH, u64, u64, 8192, 0);

INLINE const struct settings *get_settings(void)
{
    u32 only = 0;
    return bpf_map_lookup_elem(&settings, &only);
}

// A few milliseconds behind dpd's clock at most.
INLINE u64 coarse_time(const struct settings *settings)
{
    return bpf_ktime_get_coarse_ns() + settings->clock_offset;
}

INLINE bool has_sockets(void)
{
    u32 host_port_queue = 0;
    return bpf_map_lookup_elem(&sockets, &host_port_queue) != 0;
}

// The `count` words from word `at` on, in an array of lines. `count` is a power of two, and `at` a multiple of it.
INLINE volatile u64 *words_at(void *array, u32 at, u32 count)
{
    u32 number = at / LINE_WORDS;
    struct line *line = bpf_map_lookup_elem(array, &number);
    // The verifier of Linux 6.1 needs the mask to come last, and the compiler would move it.
    asm volatile("" : "+r"(at));
    return line ? &line->words[at & (LINE_WORDS - count)] : 0;
}

// A daemon that is frozen still has its sockets, and others' traffic must not wait for it.
INLINE bool daemon_is_up(const struct settings *settings)
{
    volatile u64 *alive_at = words_at(&holds, HOLDS_ALIVE_AT, 1);
    return has_sockets() && alive_at && (!*alive_at || coarse_time(settings) < *alive_at + STALLED_NANOS);
}

INLINE volatile u64 *late_words_at(u32 which, u32 at, u32 count)
{
    void *array = bpf_map_lookup_elem(&late_arrays, &which);
    return array ? words_at(array, at, count) : 0;
}

INLINE int lose(u32 cause, int action)
{
    u64 *count = bpf_map_lookup_elem(&losses, &cause);
    if (count)
        __sync_fetch_and_add(count, 1);
    return action;
}
