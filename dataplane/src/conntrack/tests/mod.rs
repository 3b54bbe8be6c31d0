//! The table against a model, against rivals, and against sudden death.

mod adoption;
mod affinity;
mod bystanders;
mod clients;
mod cursors;
mod events;
mod fairness;
mod index;
mod interleavings;
mod meta;
mod model;
mod phase;
mod record;
mod replicas;
mod room;
mod table;
mod tallies;
mod threads;
mod upkeep;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use super::phase::Progress;
use super::word::{Line, load, store};
use super::*;
use crate::address::Tuple;
use crate::clock::Tick;
use crate::spec::{Protocol, Timeouts};
use crate::testing::*;

const NOW: Tick = Tick(1000);

/// What this thread does before each access to a table.
#[derive(Clone, Copy)]
enum Pace {
    Free,
    /// Lets `shuttle` choose who goes on.
    Scheduled,
    /// Dies after so many more.
    Doomed(usize),
}

thread_local! {
    static PACE: Cell<Pace> = const { Cell::new(Pace::Free) };
}

struct Death;

pub fn step() {
    match PACE.get() {
        Pace::Free => {}
        // Unlike a yield, a sleep does not lower the thread's priority.
        Pace::Scheduled => shuttle::thread::sleep(Duration::ZERO),
        Pace::Doomed(0) => resume_unwind(Box::new(Death)),
        Pace::Doomed(left) => PACE.set(Pace::Doomed(left - 1)),
    }
}

/// Lets `work` make so many accesses, and says whether that was enough for it to finish.
fn finishes_within(steps: usize, work: impl FnOnce()) -> bool {
    PACE.set(Pace::Doomed(steps));
    let result = catch_unwind(AssertUnwindSafe(work));
    PACE.set(Pace::Free);
    result.map_err(|cause| cause.downcast::<Death>().unwrap_or_else(|other| resume_unwind(other))).is_ok()
}

fn lifetimes() -> Lifetimes {
    Lifetimes::new(&Timeouts::default())
}

/// An established flow from client number `client`, translated to SNAT port number `mapping`.
fn flow(family: Family, client: u32, mapping: u32) -> Flow {
    let tuple = |from, to| Tuple::new(Protocol::Tcp, family.socket(from), family.socket(to));
    let source = port(nth(OWN_PODS, mapping >> 14), 49152 + (mapping % 16384) as u16);
    let meta = Meta::new(family == Family::V6, Protocol::Tcp, Phase::Established, Flags::NONE, NOW);
    let tuples = [tuple(stranger(client), INGRESS_IP), tuple(A, source)];
    Flow { id: 0, meta, tuples, sequences: [client, mapping], created: Tick(client) }
}

/// Flow number `n`, in either family.
fn numbered(n: u32) -> Flow {
    flow(Family::BOTH[n as usize % 2], n, n)
}

fn in_phase(flow: Flow, phase: Phase) -> Flow {
    Flow { meta: flow.meta.with_phase(phase), ..flow }
}

fn flagged(flow: Flow, flags: Flags) -> Flow {
    Flow { meta: flow.meta.with(flags), ..flow }
}

fn in_protocol(flow: Flow, protocol: Protocol, phase: Phase) -> Flow {
    let meta = Meta::new(flow.meta.is_v6(), protocol, phase, flow.meta.flags(), NOW);
    Flow { meta, tuples: flow.tuples.map(|tuple| Tuple { protocol, ..tuple }), ..flow }
}

/// What a flow is, apart from which record it has and how often that was used before.
fn essence(flow: Flow) -> Flow {
    let flags = [Flags::DIRECT, Flags::SUPERSEDED].map(|flag| flag.when(flow.meta.has(flag)));
    let meta = flow.meta;
    Flow {
        id: 0,
        meta: Meta::new(
            meta.is_v6(),
            meta.protocol(),
            meta.phase(),
            flags[0] | flags[1],
            Tick(NOW.0.wrapping_sub(meta.idle(NOW).cast_unsigned())),
        ),
        ..flow
    }
}

fn add(table: &FlowTable, flow: &Flow) -> Result<(), Conflict> {
    let flows = table.flows();
    let id = flows.claim(flow.forward(), flow.meta, NOW, &lifetimes(), |_| {}).ok_or(Conflict::NoRoom)?;
    flows.insert(id, flow.meta, &flows.keys(&flow.tuples), flow.sequences, flow.created, [Shortcut::NONE; 2])
}

/// Adds the flow, and gives it as the table has it.
#[track_caller]
fn added(table: &FlowTable, flow: &Flow) -> Flow {
    add(table, flow).unwrap();
    holder(table, flow.forward()).unwrap()
}

/// A shortcut of counter zero, with this stamp.
fn shortcut(stamp: u16) -> Shortcut {
    Shortcut::new(ArrivalId(1), CounterId::NONE, stamp, HopId(1))
}

fn set_shortcuts(table: &FlowTable, flow: &Flow, shortcuts: [Shortcut; 2]) {
    let record = table.flows().record(flow.id).unwrap();
    Direction::BOTH
        .into_iter()
        .zip(shortcuts)
        .for_each(|(direction, it)| record.set_shortcut(flow.meta, direction, it));
}

fn shortcuts_of(table: &FlowTable, flow: &Flow) -> [Shortcut; 2] {
    Direction::BOTH.map(|direction| table.flows().record(flow.id).unwrap().shortcut(direction))
}

fn holder(table: &FlowTable, tuple: &Tuple) -> Option<Flow> {
    table.flows().find(tuple).map(|(flow, _)| flow)
}

fn keys(flow: &Flow) -> impl Iterator<Item = (Direction, Tuple)> {
    Direction::BOTH.into_iter().zip(flow.tuples).filter(|(direction, _)| flow.meta.is_indexed(*direction))
}

/// The live flows, once it is checked that the index, the count and the free records all agree with them.
#[track_caller]
fn audit(table: &FlowTable) -> Vec<Flow> {
    let (flows, records) = (table.flows(), table.size().records);
    let live: Vec<_> = (0..records as u32).filter_map(|id| flows.get(id)).collect();
    for flow in &live {
        keys(flow).for_each(|(direction, tuple)| assert_eq!(flows.find(&tuple), Some((*flow, direction))));
    }
    assert_eq!((flows.index.occupied(), table.len()), (live.iter().flat_map(keys).count(), live.len()));

    let free: Vec<_> = std::iter::from_fn(|| flows.take_any()).take(records + 1).collect();
    free.iter().rev().for_each(|&id| flows.release(id));
    let mut all: Vec<_> = live.iter().map(|flow| flow.id).chain(free).collect();
    all.sort_unstable();
    assert!(all.iter().copied().eq(0..records as u32), "records were lost or doubled: {all:?}");
    sorted(live)
}

fn sorted(flows: impl IntoIterator<Item = Flow>) -> Vec<Flow> {
    let mut flows: Vec<_> = flows.into_iter().map(essence).collect();
    flows.sort_by_key(|flow| (flow.tuples.map(|tuple| (tuple.source(), tuple.destination())), flow.meta.0));
    flows
}

/// The table as the next process finds it: the stored parts, and nothing else.
fn reopen(table: FlowTable) -> FlowTable {
    let (size, key) = (table.size(), table.key());
    let Ok(index) = zeros(size.index * TableSize::LINE_BYTES);
    FlowTable::new(size, key, Storage { index: Box::new(index), ..table.into_storage() })
}
