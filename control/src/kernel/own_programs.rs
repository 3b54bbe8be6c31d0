//! Which of the kernel's programs are ours, whichever process loaded them.
//!
//! A hook shows only ids, and asking about an id takes `CAP_SYS_ADMIN`. So each id is written down before it is attached:
//! in the host port's alias, and as a pin where there is a bpffs. Unlike a file, neither outlasts the ids' meaning.
//!
//! In the alias the ids follow `causeway programs:`. A classic filter is ours by its handle, 0xca05, and a name that
//! starts with `causeway`; `xdp=ID` in that name claims an XDP program. A host port that has our tc programs and no XDP
//! program is read by packet sockets, at every later start too.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::path::Path;

use causeway_runtime::pins::{Pinned, Pins};
use causeway_runtime::tcx;
use netlink_packet_route::link::LinkAttribute;

use super::error::{Context, Result};
use super::links::link_message;
use super::netlink::Request;
use super::{KERNEL_END, Kernel, Program};

const ALIAS_PREFIX: &str = "causeway programs:";
/// An alias holds 255 bytes, and an id has up to ten digits.
const MOST_IN_ALIAS: usize = 21;

/// The ids of our programs, and where they are pinned.
#[derive(Default)]
pub(super) struct OwnPrograms {
    pub ids: BTreeSet<u32>,
    pins: Option<Pins>,
}

impl Kernel {
    /// Pins programs in the bpffs folder of this state directory, and looks for those of earlier runs there.
    pub fn pin_programs_for(&self, state_dir: &Path) {
        self.own.lock().pins = Some(Pins::of(state_dir));
    }

    pub(super) fn recall_programs(&self) -> Result<()> {
        let alias = self.link_named(KERNEL_END)?.and_then(|link| link.alias).unwrap_or_default();
        let ids = alias.strip_prefix(ALIAS_PREFIX).unwrap_or_default().split(' ');
        self.own.lock().ids.extend(ids.filter_map(|id| id.parse::<u32>().ok()));
        Ok(())
    }

    pub(super) fn is_own_program(&self, id: u32) -> bool {
        let is_known = self.own.lock().ids.contains(&id);
        is_known || self.reopen(id).is_some() && self.own.lock().ids.insert(id)
    }

    /// An earlier run's program, if this process is allowed to get at it.
    pub(super) fn reopen(&self, id: u32) -> Option<OwnedFd> {
        self.own.lock().pins.as_ref().and_then(|pins| pins.open_program(id)).or_else(|| tcx::open_steering_program(id))
    }

    /// Writes down programs that are about to be attached.
    pub(super) fn adopt<'a>(&self, programs: impl Iterator<Item = Program<'a>>) -> Result<()> {
        let mut own = self.own.lock();
        let new: Vec<_> = programs.filter(|(_, id)| !own.ids.contains(id)).collect();
        for &(program, id) in &new {
            own.ids.insert(id);
            // Without a pin the next start is only slower.
            own.pins.iter().for_each(|pins| _ = pins.add(Pinned::Program, program, id));
        }
        drop(own);
        if new.is_empty() { Ok(()) } else { self.record_programs() }
    }

    /// Forgets all but these programs. A pin would keep an old program's maps in memory.
    pub(super) fn keep_programs(&self, ids: BTreeSet<u32>) -> Result<()> {
        let mut own = self.own.lock();
        own.pins.iter().for_each(|pins| pins.retain(Pinned::Program, |id| ids.contains(&id)));
        own.ids = ids;
        drop(own);
        self.record_programs()
    }

    pub(super) fn record_programs(&self) -> Result<()> {
        let Some(link) = self.link_named(KERNEL_END)? else { return Ok(()) };
        let ids: String = self.own.lock().ids.iter().rev().take(MOST_IN_ALIAS).map(|id| format!(" {id}")).collect();
        let alias = format!("{ALIAS_PREFIX}{ids}");
        if link.alias.as_ref() == Some(&alias) {
            return Ok(());
        }
        let message = link_message(link.spec.index, vec![LinkAttribute::IfAlias(alias)]);
        self.route.change(Request::new(libc::RTM_SETLINK, 0, &message)).context(|| format!("label {KERNEL_END}"))
    }
}
