//! Where everything lies that the workers share with the BPF programs, or with the next run.
//!
//! The runtime's build script includes this file and writes the programs' header from it, so it may use nothing else of
//! the crate. A field of a word is given by its mask. `conntrack/record.rs` says which of this is stored format.

macro_rules! shared {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$doc])* pub const $name: $type = $value;)*

        /// Every number of this file, by name.
        pub const ALL: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// The mask of `count` bits from bit `first` on.
const fn bits(first: u32, count: u32) -> u64 {
    ((1 << count) - 1) << first
}

/// The value of a field.
#[inline(always)]
pub const fn field(word: u64, mask: u64) -> u64 {
    (word & mask) >> mask.trailing_zeros()
}

/// A word in which only one field is set. What does not fit the field is cut off.
#[inline(always)]
pub const fn placed(value: u64, mask: u64) -> u64 {
    value << mask.trailing_zeros() & mask
}

shared! {
    /// The words of a cache line, which is what a record and a bucket each take.
    LINE_WORDS: usize = 8;

    // A record's words. Where there are two, or two halves, the forward direction's comes first.
    /// The `META_` and `FLAG_` fields: all that one compare-and-swap must decide.
    RECORD_META: usize = 0;
    /// Two words of IPv4 addresses. IPv6 has four a direction, in a line of its own.
    RECORD_ADDRESSES: usize = 1;
    /// Both tuples' ports. In a free record, the number of the next free one.
    RECORD_PORTS: usize = 3;
    /// The forward direction's IP and transport checksum deltas, and then the tick of creation.
    RECORD_DELTAS: usize = 4;
    /// Each direction's recent TCP sequence number, or its SCTP verification tag.
    RECORD_SEQUENCES: usize = 5;
    /// Two words of `SHORTCUT_` fields.
    RECORD_SHORTCUTS: usize = 6;

    /// The words of a flow's tally, in an array of its own: the packets and the bytes of each direction.
    TALLY_WORDS: usize = 4;

    META_LIFE: u64 = bits(0, 2);
    META_V6: u64 = bits(2, 1);
    /// For each direction: a plain packet changes nothing.
    META_STEADY: u64 = bits(3, 2);
    /// TCP, UDP, SCTP, ICMP echo or another. Three values are free.
    META_PROTOCOL: u64 = bits(5, 3);
    /// Three values are free.
    META_PHASE: u64 = bits(8, 4);
    META_FLAGS: u64 = bits(12, 15) | FLAG_REPLICA;
    /// Grows with each flow that the record holds.
    META_GENERATION: u64 = bits(27, 10);
    /// The low bits of the last packet's tick. They span 198 days, and no timeout is over 30.
    META_LAST_SEEN: u64 = bits(38, 26);

    LIFE_FREE: u64 = 0;
    LIFE_PENDING: u64 = 1;
    /// Live, with the rest of the word as format 1 had it.
    LIFE_FORMAT_1: u64 = 2;
    LIFE_LIVE: u64 = 3;

    FLAG_DNS: u64 = bits(12, 1);
    FLAG_VIA_KERNEL: u64 = bits(13, 1);
    FLAG_FROM_HOST: u64 = bits(14, 1);
    FLAG_EGRESS: u64 = bits(15, 1);
    FLAG_CLIENT_INTERNAL: u64 = bits(16, 1);
    FLAG_REPLIED: u64 = bits(17, 1);
    FLAG_REPLY_INTERNAL: u64 = bits(18, 1);
    FLAG_DIRECT: u64 = bits(19, 1);
    FLAG_SUPERSEDED: u64 = bits(20, 1);
    FLAG_SYN_AGAIN: u64 = bits(21, 1);
    FLAG_DECRYPTED: u64 = bits(22, 1);
    /// For each direction: which of the routes that marks lead to is its own.
    FLAG_FORWARD_CHOICE: u64 = bits(23, 2);
    FLAG_REPLY_CHOICE: u64 = bits(25, 2);
    FLAG_REPLICA: u64 = bits(37, 1);

    PROTOCOL_TCP: u64 = 0;
    PROTOCOL_UDP: u64 = 1;

    PHASE_OPENING: u8 = 0;
    PHASE_ACCEPTED: u8 = 1;
    PHASE_ESTABLISHED: u8 = 3;
    PHASE_CLIENT_CLOSED: u8 = 4;
    PHASE_BACKEND_CLOSED: u8 = 5;
    PHASE_CLOSED: u8 = 6;
    PHASE_ONE_WAY: u8 = 9;
    PHASE_EXCHANGE: u8 = 10;
    PHASE_STREAM: u8 = 11;
    PHASE_DELETED: u8 = 12;

    /// A side's stored TCP sequence number is rewritten only once a segment is this many bytes ahead of it, so that most
    /// packets write nothing.
    SEQ_STEP: i32 = 1 << 14;
    /// A larger jump may be a stray packet, and waits for the other side to acknowledge it.
    SEQ_JUMP: i32 = 1 << 20;
    /// A FIN, a reset or a first acknowledgement is believed from this many bytes before the stored number to `SEQ_STEP`
    /// more than that after it.
    SEQ_WINDOW: i32 = 1 << 16;

    TICK_MILLIS: u64 = 256;
    /// How many ticks another thread's clock may be ahead of one's own reading: three days, for a frozen process.
    CLOCK_LEAD: i32 = 1 << 20;
    /// The bits of the first word that a flow's timeout depends on. They lie side by side.
    TIMEOUT_CLASS: u64 = META_PROTOCOL | META_PHASE | FLAG_DNS;

    SHORTCUT_STAMP: u64 = bits(0, 15);
    SHORTCUT_HOP: u64 = bits(15, 16);
    SHORTCUT_ARRIVAL: u64 = bits(31, 13);
    SHORTCUT_COUNTER: u64 = bits(44, 20);
    STAMP_COUNT: u64 = bits(0, 13);
    /// The bank that has the stamp, from one on. With zero only the workers know it.
    STAMP_EPOCH: u64 = bits(13, 2);
    ARRIVAL_LINK: u64 = bits(0, 12);
    /// The kernel has routed the packet, or decrypted it.
    ARRIVAL_VIA_KERNEL: u64 = bits(12, 1);

    // Where the parts of a bank start, in words. The banks follow each other in one array.
    BANKS: usize = 3;
    /// The `HEAD_` fields.
    BANK_HEAD: usize = 0;
    /// Grows with each bank that is opened.
    BANK_SERIAL: usize = 1;
    /// A word of `LIFETIME_` fields for each timeout class.
    BANK_LIFETIMES: usize = LINE_WORDS;
    /// For each link a word of `LINK_` fields, and its MAC.
    BANK_LINKS: usize = BANK_LIFETIMES + (1 << TIMEOUT_CLASS.count_ones());
    /// For each hop a word of `HOP_` fields, its neighbour's MAC or zero, and two words of that neighbour's address.
    BANK_HOPS: usize = BANK_LINKS + (2 << ARRIVAL_LINK.count_ones());
    /// Four to a word, by counter.
    BANK_STAMPS: usize = BANK_HOPS + (4 << SHORTCUT_HOP.count_ones());
    BANK_WORDS: usize = BANK_STAMPS + (1 << SHORTCUT_COUNTER.count_ones()) / 4;

    HEAD_OPEN: u64 = bits(0, 1);
    HEAD_CLAMPS_MSS: u64 = bits(1, 1);
    /// Names the run that wrote the bank. Only that run's programs know what its counters stand for.
    HEAD_RUN: u64 = bits(32, 32);
    LIFETIME_SLACK: u64 = bits(0, 32);
    LIFETIME_LIMIT: u64 = bits(32, 32);
    LINK_INDEX: u64 = bits(0, 32);
    LINK_MTU: u64 = bits(32, 16);
    /// All that comes in by it is left to the workers.
    LINK_UNCARRIED: u64 = bits(48, 1);
    LINK_VIRTUAL: u64 = bits(49, 1);
    LINK_TUNNEL: u64 = bits(50, 1);
    LINK_SENDS_XDP: u64 = bits(51, 1);
    HOP_LINK: u64 = bits(0, 12);
    HOP_MTU: u64 = bits(16, 16);
    /// Without it, the neighbour is the packet's own destination.
    HOP_HAS_ADDRESS: u64 = bits(32, 1);
    /// The hop hands the packet to the kernel, as if the link had received it.
    HOP_INJECTS: u64 = bits(33, 1);
    /// With `HOP_INJECTS`: the kernel will forward the packet and lower its TTL, so the programs must not.
    HOP_FORWARDED: u64 = bits(34, 1);
    /// With `HOP_INJECTS`: the packet goes in by `ORDER_ROUTE`, on the host port.
    HOP_ROUTED: u64 = bits(35, 1);

    // What the programs count. An entry is four words: packets and bytes, in and out of a link or in each direction.
    /// A CPU's own stripe has an entry for each link, and then for each counter below `STRIPED_COUNTERS`.
    STRIPE_COUNTERS: usize = 4 << ARRIVAL_LINK.count_ones();
    STRIPED_COUNTERS: usize = 1 << 14;
    STRIPE_WORDS: usize = STRIPE_COUNTERS + 4 * STRIPED_COUNTERS;
    /// The later counters are shared by all CPUs, in arrays of this many that are made when they are needed.
    CHUNK_COUNTERS: usize = 1 << 16;
    CHUNKS: usize = (1 << SHORTCUT_COUNTER.count_ones()) / CHUNK_COUNTERS;

    /// The words of `HOLD_` fields. The upper half of a tuple's hash chooses one.
    HOLDS: usize = 1 << 14;
    /// The lowest bits of the hash.
    HOLD_TAG: u64 = bits(0, 16);
    /// The packets that have gone to a worker, and that it has not sent on yet.
    HOLD_PENDING: u64 = bits(16, 16);
    /// In units of 1,024 ns.
    HOLD_UNTIL: u64 = bits(32, 32);

    /// After the holds: a line whose first word the workers raise with each round that they finish, and then the words of
    /// `QUEUED_` fields. A packet's link and destination choose one.
    HOLDS_ROUND: usize = HOLDS;
    /// In that line too: when a worker last ran, in nanoseconds. The daemon counts as down after `STALLED_NANOS` more.
    HOLDS_ALIVE_AT: usize = HOLDS + 1;
    STALLED_NANOS: u64 = 1_000_000_000;
    HOLDS_QUEUED: usize = HOLDS + LINE_WORDS;
    QUEUED_WORDS: usize = 1 << 10;
    /// The packets with no flow that have been sent to the workers in this round.
    QUEUED_PACKETS: u64 = bits(0, 32);
    QUEUED_ROUND: u64 = bits(32, 32);
    /// Half of a socket's ring.
    MOST_QUEUED: u64 = 1024;

    /// The lines of `BYSTANDER_` words, each about one direction of a connection that is not ours. The upper half of a tuple's
    /// hash chooses the line.
    BYSTANDERS: usize = 1 << 16;
    /// When a packet last left, in units of `1 << SEEN_SHIFT` ticks.
    BYSTANDER_SEEN: u64 = bits(0, 21);
    /// Stands for the link that it left by; zero for any.
    BYSTANDER_LINK: u64 = bits(21, 8);
    /// One of the `STATE_`s; zero in a free word.
    BYSTANDER_STATE: u64 = bits(29, 3);
    /// It was opened from an address of the host's.
    BYSTANDER_OWN: u64 = bits(32, 1);
    /// Its packets go the way of the conversation's first.
    BYSTANDER_OPENER: u64 = bits(33, 1);
    /// The lowest bits of the hash.
    BYSTANDER_TAG: u64 = bits(34, 30);
    SEEN_SHIFT: u32 = 4;
    STATE_DATAGRAMS: u64 = 1;
    STATE_OPENING: u64 = 2;
    STATE_CLOSING: u64 = 3;
    /// A TCP connection whose handshake was not seen. It and `STATE_PROVEN` last `LONG_LIFE`, and the others `SHORT_LIFE`.
    STATE_MID_STREAM: u64 = 4;
    STATE_PROVEN: u64 = 5;
    /// Datagrams that have gone both ways once, and more often.
    STATE_ANSWERED: u64 = 6;
    STATE_STREAM: u64 = 7;
    /// Three minutes and five days, as under Linux.
    SHORT_LIFE: u64 = 44;
    LONG_LIFE: u64 = 105_469;

    /// Stands for every protocol that has no ports. Its flows have the protocol's number in their place.
    PORTLESS: u8 = 255;
    /// How many different ports the backends of TFTP Services may have.
    TFTP_PORTS: usize = 4;

    /// The slots of one bucket of the index. The word after them is its control word.
    BUCKET_SLOTS: usize = 7;
    /// In the control word: how many keys found the bucket full and went on to the next.
    BUCKET_OVERFLOW: u64 = bits(56, 8);
    /// At half load a key goes past more buckets than this about once in 10^11.
    MAX_PROBES: usize = 16;
    SLOT_DIRECTION: u64 = bits(0, 1);
    SLOT_RECORD: u64 = bits(1, 28);
    /// The packet is ours only until the kernel has routed it.
    SLOT_BEFORE_ROUTING: u64 = bits(30, 1);
    /// The programs leave the packet alone until the kernel has routed it.
    SLOT_AFTER_ROUTING: u64 = bits(31, 1);
    /// The lower half of the tuple's hash.
    SLOT_TAG: u64 = bits(32, 32);
    /// Set in every hash, so that no tag is that of a free slot.
    HASH_TAKEN: u64 = bits(31, 1);
    HASH_LAST_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
    /// After the buckets: the lines of the bitmap of backends that answer clients by their own address.
    REPLIER_LINES: usize = 128;

    /// Starts each half of a label, which frames on the host port have in place of MACs. It reads as a local unicast MAC.
    LABEL_MARKER: u8 = 0x02;
    HOOK_INGRESS: u8 = 1;
    HOOK_EGRESS: u8 = 2;
    HOOK_LOOPBACK: u8 = 3;
    HOOK_DECRYPTED: u8 = 4;
    ORDER_OUT: u8 = 1;
    ORDER_INJECT: u8 = 2;
    ORDER_SEND: u8 = 3;
    ORDER_RECALL_INBOUND: u8 = 4;
    ORDER_RECALL_FRONTENDS: u8 = 5;
    ORDER_ROUTE: u8 = 6;
    ORDER_ASK: u8 = 7;
    /// With `ORDER_OUT`: the neighbour is the packet's destination, or what follows: an IPv4 address, or an IPv6 one's number.
    NEXT_DESTINATION: u8 = 1;
    NEXT_GATEWAY: u8 = 2;
    NEXT_GATEWAY_V6: u8 = 3;

    /// The buffer's priority by which netfilter knows a question. Neither a wire nor a veth carries one.
    QUESTION_PRIORITY: u32 = 0xca05_0a5c;
    // Where a question has its fields, from its transport header on. They lie in a TCP option, or in what others carry.
    /// Sixteen bytes, of which an IPv4 address takes the first four.
    QUESTION_ADDRESS: usize = 28;
    QUESTION_PORT: usize = 44;
    /// A byte that is one if the flow's source will be translated.
    QUESTION_IS_MASQUERADED: usize = 46;
    /// A byte that says to whom it is reported: a worker's number, or `EXPLAINER`.
    QUESTION_ASKER: usize = 47;
    QUESTION_TICKET: usize = 48;
    /// Netfilter writes the packet's mark here, as it is routed by, and then the connection's.
    QUESTION_MARKS: usize = 52;
    QUESTION_LEN: usize = 60;
    EXPLAINER: u8 = 255;

    // The steering maps; `runtime/bpf/maps.h` has their keys.
    /// A link is internet-facing, or has a default route.
    STEERED_LEADS_OUT: u8 = 1;
    /// Another's classic filter runs before ours on a link.
    STEERED_PRECEDED: u8 = 2;
    /// How many links may have AF_XDP sockets, the host port among them, and how many each.
    SOCKET_LINKS: u32 = 32;
    QUEUES_PER_LINK: u32 = 256;
    /// The place in `sockets` that is taken while packet sockets read the host port.
    PACKET_SOCKETS: u32 = QUEUES_PER_LINK - 1;
    /// In `frontends`, on an address: all of it is ours. On a node port: it is guarded on every address of the host.
    ADDRESS_EXCLUSIVE: u32 = 1;
    /// On an address: some of its ports are frontends. On a port: it is one.
    ADDRESS_SHARED: u32 = 2;
    ADDRESS_NODE_PORTS: u32 = 4;
    ADDRESS_LOCAL: u32 = 8;
    /// The values of scope zero in `ranges`.
    RANGE_SERVICES: u32 = 1;
    RANGE_HOST: u32 = 2;
    /// The scopes in `guarded` that are no link's index.
    SCOPE_ANY_LINK: u32 = 0;
    SCOPE_BLOCKED: u32 = 1 << 31;
    SCOPE_PODS: u32 = 1 << 31 | 1;
    SCOPE_NODES: u32 = 1 << 31 | 2;
    /// The places in `losses`: why the programs dropped a packet of ours.
    LOSS_NO_SOCKET: u32 = 0;
    LOSS_NOT_CARRIED: u32 = 1;
    LOSS_SHED: u32 = 2;
    LOSSES: u32 = 3;
    /// The places in `late_arrays`: the records' IPv6 addresses, their tallies, and the first chunk of counters.
    LATE_ADDRESSES: u32 = 0;
    LATE_TALLIES: u32 = 1;
    LATE_CHUNKS: u32 = 2;
    /// The words of `sampling`. dpd keeps moving the first on while anybody reads, so sampling ends by itself if it dies.
    SAMPLING_UNTIL: usize = 0;
    SAMPLING_SNAP: usize = 1;
    SAMPLING_LOST: usize = 2;
    /// The most that a sample holds: a jumbo frame. Only GSO and the host's own loopback traffic are longer.
    MAX_SNAP: usize = 9216;

    /// The mark of a flow whose source kube-proxy translates.
    MASQUERADE_MARK: u32 = 0x4000;
    /// The index of `lo` in every network namespace.
    LOOPBACK_INDEX: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_of_a_word_do_not_overlap() {
        let words = ["META_", "SHORTCUT_", "SLOT_", "HEAD_", "LIFETIME_", "LINK_", "HOP_", "HOLD_", "BYSTANDER_"];
        let parts = [
            ("FLAG_", META_FLAGS),
            ("STAMP_", field(u64::MAX, SHORTCUT_STAMP)),
            ("ARRIVAL_", field(u64::MAX, SHORTCUT_ARRIVAL)),
        ];
        for (word, whole) in words.map(|word| (word, u64::MAX)).into_iter().chain(parts) {
            let mut free = whole;
            for (name, mask) in ALL.iter().filter(|(name, _)| name.starts_with(word)) {
                assert_eq!(free & mask, *mask, "{name}");
                free &= !mask;
            }
            assert_ne!(free, whole, "{word} has no fields");
        }
    }
}
