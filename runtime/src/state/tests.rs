//! Stored state across restarts, damage and changes of size.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;

use causeway_dataplane::{Recovery, TableSize, TablesBuilder, Tick};
use tempfile::TempDir;

use super::*;
use crate::Mapping;

/// Left by a real `dpd`: six UDP flows and six closed TCP ones, half of each in IPv6.
const FLOWS: &[u8] = include_bytes!("fixtures/v1/flows");
const SERVICES: &[u8] = include_bytes!("fixtures/v1/services");
const MAX_FLOWS: usize = 512;
const STORED: usize = 12;
const RECORDS_START: usize = 2 << 16;

fn directory(flows: &[u8]) -> (TempDir, StateDir) {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("flows"), flows).unwrap();
    fs::write(folder.path().join("services"), SERVICES).unwrap();
    let state = StateDir::open_as(folder.path(), str::from_utf8(&FLOWS[24..60]).unwrap()).unwrap();
    (folder, state)
}

fn adopt(state: &StateDir, max_flows: usize) -> (FlowStore, Recovery, Option<SetAside>) {
    let (file, set_aside) = state.flows(max_flows, false).unwrap();
    let index = Mapping::anonymous(file.size().index * TableSize::LINE_BYTES).unwrap();
    let (store, adoption) = file.check().unwrap().open(index);
    (store, adoption.finish(Tick::default()).unwrap(), set_aside)
}

/// Every flow's translation, after checking that the index finds it from both ends.
fn translations(store: &FlowStore) -> BTreeSet<String> {
    let (table, now, mut found) = (store.table(), Tick::default(), BTreeSet::new());
    table.visit(0..usize::MAX, now, TablesBuilder::new(Vec::new()).tables().lifetimes(), |flow| {
        assert_eq!(table.find(flow.protocol, flow.client, flow.frontend, now), Some(*flow));
        assert_eq!(table.find(flow.protocol, flow.backend, flow.translated_client, now), Some(*flow));
        found.insert(format!("{} {} {} {}", flow.client, flow.frontend, flow.translated_client, flow.backend));
        false
    });
    found
}

#[test]
fn version_1_opens_with_the_translations_that_its_backends_saw() {
    let (_folder, state) = directory(FLOWS);
    let (store, recovery, set_aside) = adopt(&state, MAX_FLOWS);
    assert_eq!((recovery, set_aside.is_none()), (Recovery { adopted: STORED, ..Recovery::default() }, true));
    let found = translations(&store);
    for answer in include_str!("fixtures/v1/answers.txt").lines() {
        let (_, source) = answer.split_once(' ').unwrap();
        assert!(found.iter().any(|flow| flow.split(' ').nth(2) == Some(source)), "{source} is not in {found:#?}");
    }
    assert_eq!(state.read(Document::Services).unwrap().unwrap(), SERVICES[64..]);
}

#[test]
fn version_1_is_marked_as_version_2_before_any_record_changes() {
    let (folder, state) = directory(FLOWS);
    drop(state.flows(MAX_FLOWS, false).unwrap());
    let marked = fs::read(folder.path().join("flows")).unwrap();
    assert_eq!((&marked[8..12], &marked[24..]), (&[2, 0, 0, 0][..], &FLOWS[24..]));
}

#[test]
fn flows_move_to_a_table_of_any_size_that_holds_them() {
    let (_folder, state) = directory(FLOWS);
    let original = translations(&adopt(&state, MAX_FLOWS).0);
    for max_flows in [100_000, STORED, STORED, MAX_FLOWS] {
        assert_eq!(translations(&adopt(&state, max_flows).0), original, "{max_flows}");
    }
    let (store, recovery, _) = adopt(&state, 8);
    assert_eq!((recovery.adopted, recovery.left_out), (8, STORED - 8));
    assert!(translations(&store).is_subset(&original));
}

#[test]
fn a_change_of_size_that_is_cut_short_loses_nothing() {
    let (_folder, state) = directory(FLOWS);
    drop(state.flows(4 * MAX_FLOWS, false).unwrap());
    assert_eq!(adopt(&state, MAX_FLOWS).1.adopted, STORED);
    assert!(!state.path().join("flows.new").exists(), "the draft keeps its space");
}

#[test]
fn a_flow_file_of_any_other_length_is_set_aside() {
    for length in [0, 1, 63, 64, 135, 4096, RECORDS_START, FLOWS.len() - 1] {
        let (folder, state) = directory(&FLOWS[..length]);
        let (_, recovery, set_aside) = adopt(&state, MAX_FLOWS);
        assert_eq!(recovery, Recovery::default());
        assert!(set_aside.unwrap().to_string().contains("truncated"), "{length}");
        assert_eq!(fs::read(folder.path().join("flows.rejected")).unwrap().len(), length);
    }
}

#[test]
fn damage_to_any_byte_of_the_header_or_the_shape_is_noticed() {
    let (folder, state) = directory(FLOWS);
    for at in 0..64 + 72 {
        let mut damaged = FLOWS.to_vec();
        damaged[at] ^= 0x10;
        fs::write(folder.path().join("flows"), damaged).unwrap();
        let (_, recovery, set_aside) = adopt(&state, MAX_FLOWS);
        assert!(set_aside.is_some() && recovery.adopted == 0, "byte {at}");
    }
}

#[test]
fn a_damaged_address_or_port_costs_that_flow_alone() {
    let original = translations(&adopt(&directory(FLOWS).1, MAX_FLOWS).0);
    // The first record is of IPv4, so all of its words 1 to 3 count.
    for at in RECORDS_START + 8..RECORDS_START + 32 {
        let mut damaged = FLOWS.to_vec();
        damaged[at] ^= 0x04;
        let (_folder, state) = directory(&damaged);
        let (store, recovery, _) = adopt(&state, MAX_FLOWS);
        assert_eq!((recovery.adopted, recovery.corrupt), (STORED - 1, 1), "byte {at}");
        assert!(translations(&store).is_subset(&original));
    }
}

#[test]
fn records_of_noise_yield_no_flow() {
    let mut noise = 1u64;
    let mut damaged = FLOWS.to_vec();
    for byte in &mut damaged[1 << 16..] {
        noise = noise.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        *byte = (noise >> 56) as u8;
    }
    for max_flows in [MAX_FLOWS, 2 * MAX_FLOWS] {
        assert_eq!(adopt(&directory(&damaged).1, max_flows).1.adopted, 0);
    }
}

#[test]
fn a_document_is_read_back_whole_or_set_aside() {
    let (folder, state) = directory(FLOWS);
    state.write(Document::Services, b"content").unwrap();
    assert_eq!(state.read(Document::Services).unwrap().unwrap(), b"content");
    let path = folder.path().join("services");
    let whole = fs::read(&path).unwrap();
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        assert!(state.read(Document::Services).unwrap_err().to_string().contains("truncated"));
        assert_eq!(state.read(Document::Services).unwrap(), None);
    }
}

#[test]
fn a_link_in_the_directory_is_never_followed() {
    let (folder, state) = directory(FLOWS);
    let outside = folder.path().join("precious");
    fs::write(&outside, "untouched").unwrap();
    symlink(&outside, folder.path().join("drain.new")).unwrap();
    state.write(Document::Drain, &[]).ok();
    assert_eq!(fs::read(&outside).unwrap(), b"untouched");
}

#[test]
fn a_directory_has_one_user_at_a_time_and_clears_only_our_files() {
    let (folder, state) = directory(&[]);
    assert!(matches!(StateDir::open(folder.path()), Err(StateError::InUse(_))));
    adopt(&state, MAX_FLOWS);
    fs::write(folder.path().join("notes"), "").unwrap();
    state.clear(&[]).unwrap();
    let left: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, ["notes"]);
}
