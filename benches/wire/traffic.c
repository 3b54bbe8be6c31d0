// The hop between the generator and the gateway, and the sink.

#include "kernel.h"

#define FIRST_CLIENT 0xac100000

// The words of `state`; `traffic.rs` has the same list.
enum { MODEL, GATEWAY_LINK, PORT, FIRST_FLOW, FLOWS, SENT, DELIVERED, WORDS };

// A cache line for each word, since the two ends may run on different cores. `MODEL` fills its line with a frame.
struct word {
    u64 value, padding[7];
};
MAP(state, BPF_MAP_TYPE_ARRAY, u32, struct word, WORDS, 0);

struct __attribute__((packed, aligned(2))) datagram {
    struct ethhdr ethernet;
    struct iphdr ip;
    u16 source_port, port, length, checksum;
};

#define WORD(name, index)                                     \
    u64 *name = bpf_map_lookup_elem(&state, &(u32){(index)}); \
    if (!name)                                                \
    return XDP_ABORTED

INLINE struct datagram *datagram(const struct xdp_md *context)
{
    struct datagram *packet = (void *)(long)context->data;
    if ((void *)(packet + 1) > (void *)(long)context->data_end)
        return 0;
    return packet->ethernet.h_proto == BE16(ETH_P_IP) && packet->ip.protocol == IPPROTO_UDP ? packet : 0;
}

// The checksum of a header that had the given one while its source address was zero.
INLINE u16 with_source(u16 checksum, u32 source)
{
    u32 sum = (u16)~checksum + (u16)source + (source >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

// Gives each datagram the model's headers and a client: one of `FLOWS` at random or, if that is zero, a new one.
// Then it goes on as an XDP frame or, with no link to go to, is routed as an skb.
SECTION("xdp") int hop(struct xdp_md *context)
{
    struct datagram *packet = datagram(context);
    if (!packet)
        return XDP_DROP;
    WORD(model, MODEL);
    WORD(link, GATEWAY_LINK);
    WORD(first, FIRST_FLOW);
    WORD(flows, FLOWS);
    WORD(sent, SENT);
    u64 number = (*sent)++;
    if (*flows) {
        number *= 0x9e3779b97f4a7c15;
        number = ((number ^ number >> 32) * 0x9e3779b97f4a7c15 >> 32) * *flows >> 32;
    }
    *packet = *(const struct datagram *)model;
    packet->ip.saddr = __builtin_bswap32(FIRST_CLIENT + *first + number);
    packet->ip.check = with_source(packet->ip.check, packet->ip.saddr);
    packet->checksum = with_source(packet->checksum, packet->ip.saddr) ?: 0xffff;
    return *link ? bpf_redirect(*link, 0) : XDP_PASS;
}

// Counts only what comes to the expected port, so a packet that missed its translation is not delivered.
SECTION("xdp") int sink(struct xdp_md *context)
{
    const struct datagram *packet = datagram(context);
    if (!packet)
        return XDP_PASS;
    WORD(port, PORT);
    WORD(delivered, DELIVERED);
    *delivered += BE16(packet->port) == *port;
    return XDP_DROP;
}

char program_license[] SECTION("license") = "Apache-2.0";
