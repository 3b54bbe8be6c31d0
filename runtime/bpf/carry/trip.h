// A packet that the programs try to forward themselves. They work on a copy of its headers, the same at tc and at XDP.
//
// | It then leaves | By |
// |---|---|
// | From XDP, to a link that has XDP too and can send such frames | `XDP_REDIRECT`, to the MAC in the bank. A frame with an unfinished checksum, or in several buffers, goes on to tc |
// | From tc, to an Ethernet link | The kernel's neighbour table, with GSO intact |
// | To a tunnel, or into the host | The kernel's end of the host port, with the order that a worker would give |
#pragma once

#include "../index.h"

#define IPV4_PLAIN 0x45
#define TCP_LENGTH 20
#define UDP_LENGTH 8
// The most bytes after the Ethernet header that may include the link's padding.
#define PADDED_LENGTH 50

// An IPv4 header lies so that it ends where an IPv6 header does. In both, the addresses are the last whole words.
struct headers {
    union {
        u64 words[5];
        struct ipv6hdr v6;
        struct {
            u8 unused[sizeof(struct ipv6hdr) - sizeof(struct iphdr)];
            struct iphdr v4;
        };
    };
    u32 ports;
    union {
        struct {
            u32 seq, ack;
            u8 offset, flags;
            u16 window, check, urgent;
            // The first option, which in a SYN is nearly always the MSS.
            u8 option, option_length;
            u16 mss;
        } tcp;
        struct {
            u16 length, check;
        } udp;
    };
};

struct trip {
    struct headers headers;

    // What the hook knows. `length` runs from the IP header to the end of the frame.
    u32 length, gso_size, gso_segs;
    // At tc: where the IP header starts, which is zero or after an Ethernet header.
    u32 at;
    // Interface indexes. The host's own packets came by none, and only after routing is one leaving by any.
    u32 came_by, leaves_by;
    // One of the `HOOK_`s.
    u8 hook;
    u8 v6;
    // At a bridge's port, where replies are left to the bridge's own hook.
    u8 is_before_bridging;
    u8 is_xdp;
    // At tc ingress: it came out of the IPsec tunnel that its source lies behind.
    u8 is_decrypted;
    // At XDP: the frame is not in one piece, and the MAC that it is addressed to.
    u8 is_split;
    u64 to_mac;

    // What `measure` finds. The lengths leave out the link's header and padding.
    u32 ip_length, header_length, segments;
    u8 is_tcp;
    // The transport checksum may hold only the pseudo-header's sum, for a device to finish.
    u8 may_be_unfinished;

    // What the flow's shortcut leads to: the words of its hop and of both links, as the bank has them.
    u8 is_reply;
    // It is on its way out under an egress rule.
    u8 is_masqueraded;
    u64 hold, shortcut, head, hop[4], in, out[2];
    // What the rewrite has added to the sum of the addresses, and to that of the transport header.
    u16 address_delta, transport_delta;
    u16 old_check;
};

// It is too large for the stack. No hook runs within another, so each CPU needs only one.
MAP(trips, BPF_MAP_TYPE_PERCPU_ARRAY, u32, struct trip, 1, 0);

// This CPU's trip. It is not cleared between packets, so each hook must set every field that `attempt` reads for it.
INLINE struct trip *get_trip(void)
{
    u32 only = 0;
    return bpf_map_lookup_elem(&trips, &only);
}

// What is to become of a packet. No hook's action has one of these numbers.
enum fate {
    // Whether it is ours at all is still open.
    FOR_WORKER = 100,
    // Its flow could be carried, but has earlier packets with a worker.
    HELD_BACK,
    // XDP cannot send it.
    FOR_TC,
    // Its flow changed meanwhile, as when both directions find the time stale at once.
    RACED,
    CARRIED,
};

// Whether a length is from one to `most`, in a way that every verifier follows: before Linux 6.8, `!= 0` teaches it nothing.
INLINE bool is_bounded(u64 *length, u64 most)
{
    u64 less = *length - 1;
    // The compiler must neither drop the test nor go on with the value from before it.
    asm volatile("" : "+r"(less));
    if (less >= most)
        return false;
    asm volatile("" : "+r"(less));
    *length = less + 1;
    return true;
}

// One's complement arithmetic on 16 bits, as in the dataplane's `packet/checksum.rs`.
INLINE u16 add(u32 a, u32 b)
{
    return a + b + ((a + b) >> 16);
}

INLINE u16 fold(u64 sum)
{
    sum = (u32)sum + (sum >> 32);
    sum = (u16)sum + (sum >> 16);
    return add((u16)sum, sum >> 16);
}

INLINE u16 moved(u32 checksum, u32 difference)
{
    return checksum - difference + ((checksum - difference) >> 16);
}

INLINE u32 ip_header_length(const struct trip *trip)
{
    return trip->v6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

// The bytes of the headers that may have changed, from the IP header on.
INLINE u32 changed_length(const struct trip *trip)
{
    u32 most = ip_header_length(trip) + sizeof trip->headers - sizeof trip->headers.words;
    return trip->header_length < most ? trip->header_length : most;
}

#define WORDS_OF(bytes) ((bytes) / sizeof(u32))

INLINE void copy_words(u32 *packet, u32 *copy, u32 from, u32 to, bool is_store)
{
#pragma unroll
    for (u32 n = from; n < to; n++)
        *(is_store ? &packet[n] : &copy[n]) = is_store ? copy[n] : packet[n];
}

INLINE bool copy_after(u32 ip, u32 *packet, const u32 *end, u32 *copy, bool is_store)
{
    u32 udp = ip + WORDS_OF(UDP_LENGTH), tcp = ip + WORDS_OF(TCP_LENGTH);
    if (packet + udp > end)
        return false;
    copy_words(packet, copy, 0, udp, is_store);
    if (packet + tcp <= end)
        copy_words(packet, copy, udp, tcp, is_store);
    if (packet + tcp + 1 <= end)
        copy_words(packet, copy, tcp, tcp + 1, is_store);
    return true;
}

// Copies as much of the headers as lies before `end`, from the packet or to it. `false` if that is less than UDP's.
INLINE bool copy_headers(u32 *packet, const u32 *end, struct trip *trip, bool is_store)
{
    struct headers *h = &trip->headers;
    return trip->v6 ? copy_after(WORDS_OF(sizeof h->v6), packet, end, (u32 *)&h->v6, is_store)
                    : copy_after(WORDS_OF(sizeof h->v4), packet, end, (u32 *)&h->v4, is_store);
}

// What the IP header says of the packet's length. BIG TCP says zero.
INLINE u32 claimed_length(const struct trip *trip)
{
    const struct headers *h = &trip->headers;
    return !trip->v6 ? BE16(h->v4.tot_len) : h->v6.payload_len ? sizeof h->v6 + BE16(h->v6.payload_len) : 0;
}

INLINE u64 halves(u64 word)
{
    return (u32)word + (word >> 32);
}

// Whether it is a whole TCP segment or UDP datagram right behind a bare IP header, with a hop to spare and sound lengths.
INLINE bool measure(struct trip *trip)
{
    const struct headers *h = &trip->headers;
    u32 protocol, ttl, length = claimed_length(trip), ip = ip_header_length(trip);
    if (trip->v6) {
        protocol = h->v6.version == 6 ? h->v6.nexthdr : 0;
        ttl = h->v6.hop_limit;
    } else {
        bool is_plain = *(const u8 *)&h->v4 == IPV4_PLAIN && !(h->v4.frag_off & BE16(IPV4_MORE_FRAGMENTS | IPV4_OFFSET));
        protocol = is_plain ? h->v4.protocol : 0;
        ttl = h->v4.ttl;
    }
    if (!length && trip->gso_size)
        length = trip->length;
    if (ttl < 2 || length > trip->length || (length < trip->length && trip->length > PADDED_LENGTH))
        return false;
    u32 transport = protocol == IPPROTO_TCP ? (h->tcp.offset >> 4) * 4 : UDP_LENGTH;
    if (protocol == IPPROTO_TCP ? transport < TCP_LENGTH || ip + transport > length
                                : protocol != IPPROTO_UDP || BE16(h->udp.length) < UDP_LENGTH ||
                                      ip + BE16(h->udp.length) > length)
        return false;
    trip->is_tcp = protocol == IPPROTO_TCP;
    trip->ip_length = length;
    trip->header_length = ip + transport;
    trip->segments = 1;
    if (trip->gso_size && length > ip + transport)
        trip->segments = (length - ip - transport - 1) / trip->gso_size + 1;
    // Another count shows that the segments have more headers than these, as a tunnel's do.
    return !trip->gso_size || !trip->gso_segs || trip->gso_segs == trip->segments;
}

// The longest packet that it will be on the wire.
INLINE u32 largest_segment(const struct trip *trip)
{
    return trip->segments > 1 ? trip->header_length + trip->gso_size : trip->ip_length;
}

INLINE bool may_be_unfinished(const struct trip *trip)
{
    const struct headers *h = &trip->headers;
    u64 sum = halves(h->words[4]) + (trip->v6 ? halves(h->words[1]) + halves(h->words[2]) + halves(h->words[3]) : 0);
    u64 rest = (trip->is_tcp ? IPPROTO_TCP : IPPROTO_UDP) + trip->ip_length - ip_header_length(trip);
    // Multiplying by 256 swaps the bytes of a one's complement word.
    return trip->gso_size || fold(sum + (rest << 8)) == (trip->is_tcp ? h->tcp.check : h->udp.check);
}
