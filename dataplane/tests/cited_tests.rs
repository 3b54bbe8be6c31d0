//! What the RFCs require of a gateway, what Causeway does, and the tests that show it. All of those must exist.
//!
//! | Requirement | Here | Test |
//! |---|---|---|
//! | **RFC 5382 (TCP)** REQ-1, **RFC 4787 (UDP)** REQ-1, REQ-11: one mapping for all destinations, under all conditions | Differs: only while that port is free: ports are unique per destination, because they are scarce | `a_client_keeps_one_mapping_for_all_its_destinations_while_that_is_free` |
//! | 5382 REQ-2: simultaneous open | Yes | `both_ends_may_open_and_close_at_once` |
//! | 5382 REQ-3, 4787 REQ-8: endpoint-independent or address-dependent filtering | Differs: address- and port-dependent, the strictest kind, as in Linux | `only_the_peer_that_was_addressed_can_reach_a_mapping` |
//! | 5382 REQ-4: six seconds' silence for an unsolicited SYN | Differs: one to the host's address is the host's business. Other SNAT addresses are silent | `an_address_that_is_not_the_hosts_uses_all_its_ports` |
//! | 5382 REQ-5: 2 hours 4 minutes established, 4 minutes transitory | Yes, but a closed connection gets 2 minutes and a reset one 10 s, as in Linux | `the_default_timeouts_meet_the_rfcs` |
//! | 5382 REQ-7, 4787 REQ-3: no port overloading | Differs: one port serves many destinations | `a_port_is_unique_only_per_backend_and_protocol` |
//! | 5382 REQ-8, 4787 REQ-9, 5508 REQ-7 (for ICMP errors): hairpinning | For frontends. Not to an egress mapping, which only its peer may use | `a_backend_that_reaches_itself_is_translated` |
//! | 5382 REQ-10, 4787 REQ-12, 5508 REQ-6: ICMP ends no flow | Yes, and refreshes none | `an_error_neither_refreshes_nor_ends_its_flow` |
//! | 4787 REQ-2: one address per client | Until that address is full | `clients_spread_over_the_addresses_and_each_keeps_to_one` |
//! | 4787 REQ-3a, REQ-4: keep the port's range and parity | Differs: a port from 1024 up gets one of `snat.ports`, which the host's sockets stay out of, and parity is not kept | `the_ports_of_host_sockets_and_node_ports_are_never_used` |
//! | 4787 REQ-5: at least two minutes | Differs after a single exchange, which would else use up the ports. Port 53 is shorter still, as REQ-5a allows | `each_phase_follows_its_own_configured_timeout` |
//! | 4787 REQ-6: outbound packets refresh | By either direction | `a_packet_in_either_direction_gives_a_flow_its_whole_timeout_again` |
//! | 4787 REQ-13, 5508 section 7.1: too big with DF | Yes | `a_packet_that_may_not_be_split_draws_too_big_quoting_itself` |
//! | 4787 REQ-13a, **RFC 791**: split without DF | Yes | `an_ipv4_packet_without_df_is_split_and_later_fragments_keep_only_copied_options` |
//! | 4787 REQ-14: fragments in any order, with bounded effort | Yes | `fragments_in_any_order_get_one_translation_in_both_directions`, `a_flood_of_fragments_takes_fixed_room_and_the_oldest_gives_way` |
//! | **RFC 5508 (ICMP)** REQ-1, REQ-2: queries, for 60 s | Echo only; other queries that an egress rule matches are dropped | `two_pings_with_one_identifier_get_their_own_replies` |
//! | 5508 REQ-3: validate an error's checksums | Differs: they are patched, so a corrupt packet stays corrupt for its receiver to drop | `property_every_frame_gets_one_counted_verdict_and_keeps_the_promises` |
//! | 5508 REQ-4, REQ-5: translate errors by their quote, both ways | Yes, from the ports on. The CRC in a cut-off SCTP quote is not restored | `an_error_reaches_the_sender_with_the_quote_as_it_was_sent`, `an_error_is_translated_however_short_its_quote` |
//! | 5508 section 7.2, **RFC 1812** 5.3.1: time exceeded | Yes | `a_packet_with_no_hop_left_draws_time_exceeded_from_the_gateway` |
//! | **RFC 4443** 2.4 (c), 1812 4.3.2.3: size of an error | 1,280 and 576 bytes | `an_error_quotes_as_much_as_fits_the_smallest_mtu` |
//! | 4443 2.4 (e): none about an error, or to a source that is no one machine | Yes | `no_error_is_sent_about_an_error`, `sources_that_no_machine_can_have_are_spoofed` |
//! | 4443 2.4 (f): rate limit | Yes | `answers_are_limited_per_source_after_a_burst_of_100`, `answers_to_many_sources_are_limited_in_all` |
//! | **RFC 5722**: an overlap discards the datagram | Yes, in IPv4 too. An exact duplicate is dropped alone | `an_overlap_or_a_second_end_discards_the_whole_datagram`, `an_exact_duplicate_is_dropped_alone` |
//! | **RFC 8200** 4.5: 60 s to reassemble, then an error | Differs: 10 s and silence, since the room is fixed | `a_datagram_waits_ten_seconds_for_its_rest` |
//! | **RFC 7112**, **RFC 1858**: the first fragment holds the transport header | Yes | `impossible_fragments_are_malformed` |
//! | **RFC 6946**: atomic fragments | Taken as whole | `an_ipv6_fragment_header_alone_makes_no_fragment` |
//! | **RFC 6864** 5.3.1: unique ids behind a NAT | For what leaves in fragments. A packet that leaves whole keeps its id, as in Linux | `clients_behind_one_snat_address_never_share_a_fragment_id` |
//! | **RFC 6056**: unpredictable ports | A keyed hash, then a keyed walk of the whole range | `ports_follow_no_pattern_and_depend_on_the_secret`, `every_port_is_usable_and_none_is_given_twice` |
//! | **RFC 5961**: blind resets and SYNs | A stray SYN moves no open connection. Differs for a reset: it is believed within a window, not only at the exact number | `a_reset_is_believed_only_near_the_senders_sequence`, `a_stray_syn_does_not_move_an_open_connection` |
//! | **RFC 9293** 3.10.7.1: a reset's numbers | Yes | `a_reset_takes_its_numbers_from_the_segment_and_is_never_answered` |
//! | **RFC 3168** 5.3: congestion marks survive | Yes | `a_congestion_mark_on_any_fragment_survives` |
//! | **RFC 768**, **RFC 1624**: checksums | Updated incrementally. A zero UDP checksum stays zero; in IPv6 too, where it is the receiver's to refuse | `a_zero_udp_checksum_stays_zero_and_no_other_becomes_zero` |
//! | **RFC 7126**, **RFC 5095**: source routes | Dropped, as is any IPv6 routing header with segments left | `a_source_route_is_dropped` |
//! | **RFC 3704**: reverse path | Strict, or loose by interface | `an_admitted_source_on_the_wrong_interface_is_spoofed` |
//! | **RFC 9260** (SCTP): CRC and tags | Yes. Addresses inside chunks are not translated, so multi-homing does not work | `an_association_ends_only_with_one_of_its_own_tags` |

use std::fs;
use std::path::Path;

fn sources(folder: &Path) -> String {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { sources(&path) } else { fs::read_to_string(path).unwrap() }).collect()
}

#[test]
fn every_requirement_cites_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = include_str!("cited_tests.rs");
    let code: String = sources(&root.join("src")).split_whitespace().collect();
    let table = page
        .lines()
        .filter_map(|line| line.strip_prefix("//! "))
        .skip_while(|line| !line.starts_with("| Requirement |"))
        .skip(2);
    let rows: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    assert!(!rows.is_empty(), "the table of requirements is gone");
    for row in rows {
        for name in row.rsplit('|').nth(1).unwrap().split(',').map(|name| name.trim().trim_matches('`')) {
            assert!(code.contains(&format!("#[test]fn{name}(")), "there is no test `{name}`");
        }
    }
}
