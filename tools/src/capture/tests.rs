//! Each form of capture, built byte by byte, and what the reader makes of it.

use std::io::{Cursor, Write};
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::input::ByteOrder::{self, Big, Little};
use super::*;

const IPV4: &[u8] = &[0x45, 1, 2, 3, 4];
const IPV6: &[u8] = &[0x60, 1, 2, 3, 4];

fn ethernet(ip: &[u8]) -> Vec<u8> {
    [&[0; 12][..], if ip == IPV6 { &[0x86, 0xdd] } else { &[8, 0] }, ip].concat()
}

fn words(order: ByteOrder, words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| if order == Big { word.to_be_bytes() } else { word.to_le_bytes() }).collect()
}

fn halves(order: ByteOrder, first: u32, second: u32) -> u32 {
    if order == Big { first << 16 | second } else { second << 16 | first }
}

fn pcap(order: ByteOrder, magic: u32, link_type: u32, packets: &[&[u8]]) -> Vec<u8> {
    let mut file = words(order, &[magic, halves(order, 2, 4), 0, 0, 4, link_type]);
    for packet in packets {
        file.extend(words(order, &[7, 9, packet.len() as u32, packet.len() as u32]));
        file.extend(*packet);
    }
    file
}

fn raw_pcap(packets: &[&[u8]]) -> Vec<u8> {
    pcap(Little, pcap::MAGIC_MICROSECONDS, 101, packets)
}

fn block(order: ByteOrder, kind: u32, fields: &[u32], data: &[u8]) -> Vec<u8> {
    let mut body = [&words(order, fields), data].concat();
    body.resize(body.len().next_multiple_of(4), 0);
    let length = body.len() as u32 + 12;
    [words(order, &[kind, length]), body, words(order, &[length])].concat()
}

fn section(order: ByteOrder) -> Vec<u8> {
    block(order, pcapng::SECTION_HEADER, &[pcapng::BYTE_ORDER_MAGIC, halves(order, 1, 0), !0, !0], &[])
}

fn interface(order: ByteOrder, link_type: u32, resolution: u8) -> Vec<u8> {
    block(order, 1, &[halves(order, link_type, 0), 0, halves(order, 9, 1)], &[resolution])
}

fn packet(order: ByteOrder, id: u32, ticks: u32, data: &[u8]) -> Vec<u8> {
    block(order, 6, &[id, 0, ticks, data.len() as u32, data.len() as u32], data)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[derive(Debug)]
struct Contents {
    packets: Vec<(u64, Vec<u8>)>,
    cut_off: bool,
}

fn read(file: &[u8]) -> Result<Contents, CaptureError> {
    let mut reader = Reader::new(Cursor::new(file.to_vec()))?;
    let mut packets = Vec::new();
    while let Some(packet) = reader.next_packet()? {
        packets.push((packet.time_ns, packet.frame.to_vec()));
    }
    Ok(Contents { packets, cut_off: reader.was_cut_off() })
}

#[test]
fn pcap_is_read_in_either_byte_order_and_resolution_and_gzipped_in_parts() {
    for order in [Little, Big] {
        for (magic, time) in [(pcap::MAGIC_MICROSECONDS, 7_000_009_000), (pcap::MAGIC_NANOSECONDS, 7_000_000_009)] {
            let file = pcap(order, magic, 101, &[IPV4]);
            for file in [[gzip(&file[..30]), gzip(&file[30..])].concat(), file] {
                assert_eq!(read(&file).unwrap().packets, [(time, ethernet(IPV4))]);
            }
        }
    }
}

#[test]
fn every_link_type_becomes_untagged_ethernet() {
    type Header<'a> = &'a [&'a [u8]];
    let cases: &[(u32, Header, &[u8])] = &[
        (1, &[&[0; 12], &[8, 0]], IPV4),
        (1, &[&[0; 12], &[0x88, 0xa8, 0, 5, 0x81, 0, 0, 6, 0x86, 0xdd]], IPV6),
        (113, &[&[9; 14], &[8, 0]], IPV4),
        (113, &[&[9; 14], &[0x81, 0, 0, 5, 8, 0]], IPV4),
        (276, &[&[0x86, 0xdd], &[9; 18]], IPV6),
        (0, &[&[2, 0, 0, 0]], IPV4),
        (0, &[&[30, 0, 0, 0]], IPV6),
        (108, &[&[0, 0, 0, 24]], IPV6),
        (12, &[], IPV4),
        (228, &[], IPV4),
        (229, &[], IPV6),
    ];
    for &(link_type, header, ip) in cases {
        let data = [&header.concat(), ip].concat();
        let contents = read(&pcap(Little, pcap::MAGIC_MICROSECONDS, link_type, &[&data, &[]])).unwrap();
        assert_eq!((&contents.packets[0].1, contents.packets[1].1.len()), (&ethernet(ip), 0), "link type {link_type}");
    }
}

#[test]
fn each_pcapng_section_has_its_own_byte_order_interfaces_and_clocks() {
    let file = [
        section(Little),
        interface(Little, 1, 3),
        interface(Little, 9, 6),
        interface(Little, 101, 0x80 | 10),
        packet(Little, 0, 1500, &ethernet(IPV4)),
        block(Little, 0xbad, &[1, 2], b"custom"),
        packet(Little, 2, 512, IPV6),
        section(Big),
        // Microseconds by default, and an offset of 100 s.
        block(Big, 1, &[halves(Big, 101, 0), 0, halves(Big, 14, 8), 0, 100], &[]),
        block(Big, 2, &[halves(Big, 0, 3), 0, 4, 5, 5], IPV4),
        block(Big, 3, &[5], IPV6),
    ];
    let expected = [(1_500_000_000, IPV4), (500_000_000, IPV6), (100_000_004_000, IPV4), (100_000_004_000, IPV6)];
    assert_eq!(read(&file.concat()).unwrap().packets, expected.map(|(time, ip)| (time, ethernet(ip))));
}

#[test]
fn snapped_packet_is_padded_to_its_length() {
    let file = [raw_pcap(&[]), words(Little, &[0, 0, 5, 8]), IPV4.to_vec()].concat();
    let frame = [ethernet(IPV4), vec![0; 3]].concat();
    let mut reader = Reader::new(Cursor::new(file)).unwrap();
    assert_eq!(reader.next_packet().unwrap(), Some(Packet { time_ns: 0, frame: &frame, padding: 3 }));
}

#[test]
fn file_cut_anywhere_in_its_last_packet_gives_the_others() {
    let pcapng = [section(Big), interface(Big, 101, 6), packet(Big, 0, 1, IPV4), packet(Big, 0, 2, IPV6)].concat();
    let gzip_trailer = 8;
    let files =
        [(raw_pcap(&[IPV4, IPV6]), 1..21), (gzip(&pcapng), gzip_trailer + 1..gzip_trailer + 40), (pcapng, 1..40)];
    for (file, cuts) in files {
        assert!(!read(&file).unwrap().cut_off);
        for cut in cuts {
            let contents = read(&file[..file.len() - cut]).unwrap();
            assert_eq!((contents.packets.len(), contents.cut_off), (1, true), "{cut} bytes short");
        }
    }
}

#[test]
fn each_refusal_names_its_cause() {
    let pcapng = |blocks: &[Vec<u8>]| [section(Little), interface(Little, 101, 6), blocks.concat()].concat();
    let cases = [
        (Vec::new(), "it is empty"),
        (b"interfaces: []\n".to_vec(), "not a pcap or pcapng"),
        (vec![0x28, 0xb5, 0x2f, 0xfd, 0], "zstd -dc"),
        (raw_pcap(&[])[..20].to_vec(), "within its file header"),
        (pcap(Big, pcap::MAGIC_MICROSECONDS, 9, &[]), "link type 9 (PPP)"),
        (pcapng(&[interface(Little, 999, 6), packet(Little, 1, 0, IPV4)]), "link type 999 is"),
        ([raw_pcap(&[]), words(Little, &[0, 0, !0, !0])].concat(), "captured length is 4294967295, over the limit"),
        ([raw_pcap(&[]), words(Little, &[0, 0, 0, !0])].concat(), "original length is 4294967295, over the limit"),
        (pcapng(&[words(Little, &[6, 0xffff_fffc])]), "block's length is 4294967292, over the limit"),
        (pcapng(&[words(Little, &[6, 0])]), "impossible length"),
        (pcapng(&[words(Little, &[5, 12, 16])]), "two lengths differ"),
        (pcapng(&[block(Little, 6, &[0, 0, 0, 99, 99], IPV4)]), "shorter than its content"),
        (pcapng(&[packet(Little, 1, 0, IPV4)]), "not described"),
        (pcapng(&[interface(Little, 1, 6).repeat(MAX_INTERFACES)]), "number of interfaces is 65537"),
    ];
    for (file, cause) in cases {
        let message = read(&file).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn one_damaged_byte_never_yields_more_packets_than_there_were() {
    let pcapng = [section(Little), interface(Little, 113, 9), packet(Little, 0, !0, &[0x81, 0].repeat(12))].concat();
    for file in [raw_pcap(&[IPV4]), gzip(&pcapng), pcapng] {
        for (at, value) in (0..file.len()).flat_map(|at| [0, 1, 0x7f, 0x80, 0xff].map(|value| (at, value))) {
            let mut damaged = file.clone();
            damaged[at] = value;
            assert!(read(&damaged).map_or(0, |contents| contents.packets.len()) <= 1);
        }
    }
}

#[test]
fn what_is_written_reads_back_and_tshark_sees_its_annotations() {
    let time = 1_700_000_000_123_456_789;
    let annotation = Annotation {
        interface: Some("wan"),
        direction: Some(Direction::Out),
        comment: Some("hello"),
        original_length: None,
    };
    let write = |format, resolution| {
        let mut file = Vec::new();
        let mut writer = Writer::new(&mut file, format, resolution).unwrap();
        writer.write(time, &ethernet(IPV4), Annotation::default()).unwrap();
        writer.write(time, &ethernet(IPV6), annotation).unwrap();
        file
    };
    for format in [Format::Pcap, Format::Pcapng] {
        for (resolution, time) in [(Resolution::Nanoseconds, time), (Resolution::Microseconds, time - 789)] {
            assert_eq!(
                read(&write(format, resolution)).unwrap().packets,
                [(time, ethernet(IPV4)), (time, ethernet(IPV6))]
            );
        }
    }
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&write(Format::Pcapng, Resolution::Nanoseconds)).unwrap();
    let fields = "-Y frame.number==2 -T fields -e frame.time_epoch -e frame.interface_name -e frame.comment";
    let output = Command::new("tshark").arg("-r").arg(file.path()).args(fields.split(' ')).output().expect("tshark");
    assert_eq!(String::from_utf8_lossy(&output.stdout), "1700000000.123456789\twan\thello\n");
}

#[test]
fn property_a_damaged_capture_is_read_or_refused_and_keeps_to_the_limits() {
    let cooked = [&[9; 14][..], &[0x81, 0, 0, 5, 8, 0], IPV4].concat();
    let mut samples = vec![raw_pcap(&[IPV4, IPV6]), gzip(&raw_pcap(&[IPV4]))];
    for (order, link_type, data) in
        [(Little, 1, &*ethernet(IPV4)), (Big, 113, &cooked), (Little, 276, &cooked), (Big, 0, &cooked)]
    {
        samples.push(pcap(order, pcap::MAGIC_NANOSECONDS, link_type, &[data, data]));
        let simple = block(order, 3, &[data.len() as u32], data);
        samples.push([section(order), interface(order, link_type, 9), packet(order, 0, 7, data), simple].concat());
    }
    causeway_lab::damage::try_damaged(&samples, |file| {
        let Ok(Contents { packets, .. }) = read(file) else { return false };
        assert!(
            packets.len() <= file.len() / 16 && packets.iter().all(|(_, frame)| frame.len() <= MAX_PACKET_BYTES + 14)
        );
        !packets.is_empty()
    });
}
