// Reads as much of a packet as steering needs. The dataplane's `packet/parse.rs` follows the same rules.
#pragma once

#include "maps.h"

// As many as fit into a packet.
#define MAX_EXTENSION_HEADERS (65536 / 8)
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_OFFSET 0x1fff
#define IPV6_MORE_FRAGMENTS 1
#define IPV6_OFFSET 0xfff8
#define ICMP_HEADER_LENGTH 8
#define TCP_FLAGS_OFFSET 13
#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10
#define MAPPED_PREFIX 0xffff0000

enum body {
    BODY_OTHER,
    BODY_PORTS,
    BODY_ICMP_ERROR,
    // Neighbour discovery, which is always the kernel's.
    BODY_LINK_CONTROL,
    // The packet ends before its headers do, so it might have any ports.
    BODY_HIDDEN,
};

enum piece { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

struct packet {
    union address src, dst;
    // As they lie in the packet. An echo request's identifier is its source port, and a reply's its destination port.
    // A protocol with no ports counts as `PORTLESS`, and has its number in the place of both.
    u32 ports;
    u32 fragment_id;
    u32 transport;
    // IPv6: where the packet ends, and the link's padding starts.
    u32 end;
    u8 protocol;
    u8 v6;
    u8 body;
    u8 piece;
    // At tc only.
    u8 tcp_flags;
};

INLINE void set_ipv4(union address *address, u32 bits)
{
    address->halves[0] = 0;
    address->words[2] = MAPPED_PREFIX;
    address->words[3] = bits;
}

INLINE bool is_mapped(const union address *address)
{
    return address->halves[0] == 0 && address->words[2] == MAPPED_PREFIX;
}

INLINE bool is_ip(u32 protocol)
{
    return protocol == BE16(ETH_P_IP) || protocol == BE16(ETH_P_IPV6);
}

INLINE bool has_ports(u8 protocol)
{
    return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP;
}

INLINE void reverse(struct packet *packet)
{
    union address src = packet->src;
    packet->src = packet->dst;
    packet->dst = src;
    packet->ports = packet->ports << 16 | packet->ports >> 16;
}

// XDP reads only TCP, UDP and SCTP right behind a plain IP header. Everything else goes on to the tc hook.
INLINE bool parse_plain(const struct xdp_md *context, struct packet *packet)
{
    const struct ethhdr *ethernet = (void *)(long)context->data;
    const void *end = (void *)(long)context->data_end;
    const struct iphdr *v4 = (void *)(ethernet + 1);
    const struct ipv6hdr *v6 = (void *)(ethernet + 1);
    if ((void *)(v4 + 1) + sizeof packet->ports > end)
        return false;
    if (ethernet->h_proto == BE16(ETH_P_IP)) {
        if (v4->version != 4 || v4->ihl != 5 || v4->frag_off & BE16(IPV4_MORE_FRAGMENTS | IPV4_OFFSET))
            return false;
        set_ipv4(&packet->src, v4->saddr);
        set_ipv4(&packet->dst, v4->daddr);
        packet->protocol = v4->protocol;
        packet->ports = *(const u32 *)(v4 + 1);
    } else if (ethernet->h_proto == BE16(ETH_P_IPV6) && (void *)(v6 + 1) + sizeof packet->ports <= end) {
        __builtin_memcpy(&packet->src, &v6->saddr, sizeof packet->src);
        __builtin_memcpy(&packet->dst, &v6->daddr, sizeof packet->dst);
        packet->protocol = v6->nexthdr;
        packet->ports = *(const u32 *)(v6 + 1);
        packet->v6 = true;
        if (v6->version != 6 || is_mapped(&packet->src) || is_mapped(&packet->dst))
            return false;
    } else {
        return false;
    }
    packet->body = BODY_PORTS;
    return has_ports(packet->protocol);
}

INLINE bool parse_ipv4(const struct __sk_buff *skb, u32 at, struct packet *packet)
{
    struct iphdr ip;
    if (bpf_skb_load_bytes(skb, at, &ip, sizeof ip) || ip.version != 4)
        return false;
    set_ipv4(&packet->src, ip.saddr);
    set_ipv4(&packet->dst, ip.daddr);
    packet->protocol = ip.protocol;
    packet->transport = at + ip.ihl * 4;
    packet->fragment_id = ip.id | (u32)ip.protocol << 16;
    if (ip.frag_off & BE16(IPV4_OFFSET))
        packet->piece = LATER_FRAGMENT;
    else if (ip.frag_off & BE16(IPV4_MORE_FRAGMENTS))
        packet->piece = FIRST_FRAGMENT;
    return true;
}

INLINE bool is_extension(u8 protocol)
{
    return protocol == IPPROTO_HOPOPTS || protocol == IPPROTO_ROUTING || protocol == IPPROTO_DSTOPTS ||
           protocol == IPPROTO_FRAGMENT || protocol == IPPROTO_AH;
}

// Steps over one extension header, and says whether there was one. These are the headers that netfilter steps over.
VERIFIED_ONCE int skip_extension(struct __sk_buff *skb, struct packet *packet)
{
    struct {
        u8 next, length;
        u16 offset;
        u32 id;
    } header;
    if (!packet || packet->piece == LATER_FRAGMENT)
        return false;
    u8 kind = packet->protocol;
    if (!is_extension(kind) || bpf_skb_load_bytes(skb, packet->transport, &header, sizeof header))
        return false;
    if (kind == IPPROTO_FRAGMENT && header.offset & BE16(IPV6_OFFSET | IPV6_MORE_FRAGMENTS)) {
        // What a fragment within a fragment holds cannot be told.
        if (packet->piece != WHOLE)
            return false;
        packet->piece = header.offset & BE16(IPV6_OFFSET) ? LATER_FRAGMENT : FIRST_FRAGMENT;
        packet->fragment_id = header.id;
    }
    packet->protocol = header.next;
    packet->transport += kind == IPPROTO_FRAGMENT ? sizeof header
                         : kind == IPPROTO_AH     ? (header.length + 2) * 4
                                                  : (header.length + 1) * 8;
    return true;
}

struct walk {
    struct __sk_buff *skb;
    struct packet *packet;
};

static long walk_extensions(u32 seen, struct walk *walk)
{
    return !skip_extension(walk->skb, walk->packet);
}

INLINE bool parse_ipv6(struct __sk_buff *skb, u32 at, struct packet *packet)
{
    struct ipv6hdr ip;
    if (bpf_skb_load_bytes(skb, at, &ip, sizeof ip) || ip.version != 6)
        return false;
    __builtin_memcpy(&packet->src, &ip.saddr, sizeof packet->src);
    __builtin_memcpy(&packet->dst, &ip.daddr, sizeof packet->dst);
    // The kernel accepts such a source, which must not pass for the IPv4 address that it is written like.
    if (is_mapped(&packet->src))
        packet->src = (union address){};
    packet->protocol = ip.nexthdr;
    packet->transport = at + sizeof ip;
    packet->end = packet->transport + BE16(ip.payload_len);
    if (is_extension(ip.nexthdr))
        bpf_loop(MAX_EXTENSION_HEADERS, walk_extensions, &(struct walk){skb, packet}, 0);
    return !is_mapped(&packet->dst);
}

INLINE void parse_icmp(const struct __sk_buff *skb, struct packet *packet)
{
    struct {
        u8 type, code;
        u16 checksum, id;
    } icmp;
    if (bpf_skb_load_bytes(skb, packet->transport, &icmp, sizeof icmp))
        return;
    u8 type = icmp.type;
    bool request = type == (packet->v6 ? 128 : 8);
    if (request || type == (packet->v6 ? 129 : 0)) {
        packet->body = BODY_PORTS;
        packet->ports = request ? icmp.id : (u32)icmp.id << 16;
    } else if (packet->v6 ? type >= 1 && type <= 4 : type == 3 || type == 11 || type == 12) {
        packet->body = BODY_ICMP_ERROR;
    } else if (packet->v6 && type >= 133 && type <= 137) {
        packet->body = BODY_LINK_CONTROL;
    }
}

INLINE void parse_ports(const struct __sk_buff *skb, struct packet *packet)
{
    struct __attribute__((packed)) {
        u32 ports;
        u8 between[TCP_FLAGS_OFFSET - sizeof(u32)], flags;
    } tcp;
    if (packet->protocol == IPPROTO_TCP && !bpf_skb_load_bytes(skb, packet->transport, &tcp, sizeof tcp)) {
        packet->ports = tcp.ports;
        packet->tcp_flags = tcp.flags;
    } else if (bpf_skb_load_bytes(skb, packet->transport, &packet->ports, sizeof packet->ports)) {
        return;
    }
    packet->body = BODY_PORTS;
}

INLINE void make_portless(struct packet *packet)
{
    packet->ports = packet->protocol * 0x01000100u;
    packet->protocol = PORTLESS;
    packet->body = BODY_PORTS;
}

// Reads the IP packet at `at` into `packet`, which is all zeros but for `v6`.
VERIFIED_ONCE int parse(struct __sk_buff *skb, u32 at, struct packet *packet)
{
    if (!packet || !(packet->v6 ? parse_ipv6(skb, at, packet) : parse_ipv4(skb, at, packet)))
        return false;
    if (packet->piece == LATER_FRAGMENT)
        return true;
    // The kernel would join the next fragment at the end, and never read the padding that these offsets point into.
    bool is_cut = packet->piece == FIRST_FRAGMENT && packet->transport + sizeof packet->ports > packet->end;
    if (packet->v6 && (is_extension(packet->protocol) || is_cut))
        packet->body = BODY_HIDDEN;
    else if (packet->protocol == (packet->v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP))
        parse_icmp(skb, packet);
    else if (has_ports(packet->protocol))
        parse_ports(skb, packet);
    else
        make_portless(packet);
    return true;
}
