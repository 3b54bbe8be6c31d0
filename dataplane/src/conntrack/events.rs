//! What happens to flows, for a reader off the packet path. A slow reader loses events, never packets.

use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_queue::ArrayQueue;

use super::portable::PortableFlow;
use super::record::Flow;
use crate::clock::Tick;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    /// A packet has made the flow.
    Opened,
    /// `FlowTable::adopt` has brought it in.
    Adopted,
    /// It has another phase, or other flags.
    Changed,
    /// It has left the table.
    Ended(Ending),
}

/// Why a flow leaves the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Expired,
    /// The table needed its record.
    Evicted,
    /// Another conversation needed one of its tuples.
    Replaced,
    /// Its backend is gone, and its next datagram gets another.
    BackendGone,
    /// An operator or an access rule ended it. An open connection only changes, to `Phase::Deleted`, and expires later.
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub change: Change,
    /// The number of the flow's record, by which more can be kept about it elsewhere.
    pub record: u32,
    /// As the change left it, with ages as of when the event is taken.
    pub flow: PortableFlow,
}

/// The events of one table. Each thread's come in order; two that race on one flow may tell of it in either order.
pub struct Events {
    queue: ArrayQueue<(Change, Flow)>,
    lost: AtomicU64,
}

impl Events {
    pub(super) fn new(capacity: usize) -> Self {
        Self { queue: ArrayQueue::new(capacity.max(1)), lost: AtomicU64::new(0) }
    }

    #[inline(never)]
    pub(super) fn push(&self, change: Change, flow: Flow) {
        if self.queue.push((change, flow)).is_err() {
            self.lost.fetch_add(1, Ordering::SeqCst);
        }
    }

    /// Takes the oldest event.
    pub fn take(&self, now: Tick) -> Option<Event> {
        self.queue.pop().map(|(change, flow)| Event { change, record: flow.id, flow: PortableFlow::new(&flow, now) })
    }

    /// How many found the queue full.
    pub fn lost(&self) -> u64 {
        self.lost.load(Ordering::SeqCst)
    }
}
