//! Attaches our programs to a link, so that they outlive the process and never displace anyone else's.
//!
//! The tc programs go first in line on the tcx hooks. Only a kernel without those gets classic `filters`.
//!
//! The programs answer "next" for what is not ours, and leave a link's qdisc to others. They are attached without a BPF link,
//! so they outlive `dpd`. A start that can open the last run's programs, by their pins or with `CAP_SYS_ADMIN`, swaps
//! each in one step. Otherwise it puts the new one in front and then removes the old, for which the kernel waits a
//! grace period.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use causeway_runtime::tcx::{Line, Side};
use netlink_packet_route::link::{LinkAttribute, LinkXdp};

use super::Kernel;
use super::error::{Context, KernelError, Refusal, Result};
use super::host_port::is_host_port;
use super::links::{Link, link_message};
use super::netlink::Request;

const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_FLAGS_DRV_MODE: u32 = 4;
const NO_PROGRAM: RawFd = -1;
/// Steps that one hook may take: a program of ours in each of its places, and a few changes by others meanwhile.
const MOST_STEPS: usize = 80;

/// A loaded program, and the kernel's id for it.
pub type Program<'a> = (BorrowedFd<'a>, u32);

/// What a link should run. Others' programs see a packet only if ours answers "next", which is `TC_ACT_UNSPEC`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Programs<'a> {
    pub xdp: Option<Program<'a>>,
    pub ingress: Option<Program<'a>>,
    pub egress: Option<Program<'a>>,
}

impl<'a> Programs<'a> {
    pub(super) fn tc(&self) -> [Option<Program<'a>>; 2] {
        [self.ingress, self.egress]
    }
}

fn id(program: Option<Program<'_>>) -> Option<u32> {
    program.map(|(_, id)| id)
}

impl Kernel {
    /// Makes `programs` our only ones on the link. Each takes over from its predecessor with no gap between them.
    ///
    /// If XDP is refused, the tc programs are in place all the same.
    pub fn attach(&self, link: u32, programs: Programs<'_>) -> Result<()> {
        let found = self.link(link)?;
        let name = &found.spec.name;
        // Filters may be all that says whose the XDP program is, so that is written down before they go.
        let filters = self.filters(link)?;
        self.own.lock().ids.extend(filters.iter().flat_map(|side| side.named_xdp()));
        self.adopt([programs.xdp, programs.ingress, programs.egress].into_iter().flatten())?;
        if self.has_tcx {
            for (side, program) in Side::BOTH.into_iter().zip(programs.tc()) {
                self.line_up(link, side, program).context(|| format!("change the tc programs of {name:?}"))?;
            }
            self.remove_filters(&found, &filters)?;
        } else {
            self.set_filters(&found, filters, programs)?;
        }
        self.replace_xdp(&found, programs.xdp)
    }

    /// Whether exactly `programs` are ours on a link that `attach` has given them to. If not, `attach` repairs it.
    pub fn is_attached(&self, link: u32, programs: Programs<'_>) -> Result<bool> {
        let check = || {
            if programs.xdp.is_some() && self.own_xdp(&self.link(link)?) != id(programs.xdp) {
                return Ok(false);
            }
            if !self.has_tcx {
                return self.has_filters(link, programs);
            }
            let [ingress, egress] = self.lines(link)?;
            let leads = |line: Line, program| id(program).is_none_or(|id| line.programs.first() == Some(&id));
            Ok(leads(ingress, programs.ingress) && leads(egress, programs.egress))
        };
        check().or_else(|error: KernelError| if error.is_link_gone() { Ok(false) } else { Err(error) })
    }

    /// Removes our programs. The link need not exist.
    pub fn detach(&self, link: u32) -> Result<()> {
        self.attach(link, Programs::default()).or_else(|error| if error.is_link_gone() { Ok(()) } else { Err(error) })
    }

    /// Every link that has something of ours on it, whichever process put it there. The host port is among them.
    ///
    /// Programs that are on no link any more are forgotten.
    pub fn hooked_links(&self) -> Result<Vec<u32>> {
        let filtered = self.learn_from_filters()?;
        let (mut hooked, mut in_use) = (Vec::new(), BTreeSet::new());
        for link in self.links()? {
            let index = link.spec.index;
            let lines = match self.has_tcx.then(|| self.lines(index)).transpose() {
                Err(error) if error.is_link_gone() => continue,
                lines => lines?,
            };
            let on_tcx = lines.into_iter().flatten().flat_map(|line| line.programs);
            let own: Vec<_> = on_tcx.filter(|&id| self.is_own_program(id)).chain(self.own_xdp(&link)).collect();
            hooked.extend((!own.is_empty() || filtered.contains(&index)).then_some(index));
            in_use.extend(own);
        }
        self.keep_programs(in_use)?;
        Ok(hooked)
    }

    /// Whether the link's XDP program is one that a `dpd` attached.
    pub fn has_own_xdp(&self, link: u32) -> Result<bool> {
        self.learn_from_filters()?;
        Ok(self.own_xdp(&self.link(link)?).is_some())
    }

    fn own_xdp(&self, link: &Link) -> Option<u32> {
        let xdp = link.details.xdp.filter(|xdp| xdp.is_native)?;
        (is_host_port(link) || self.is_own_program(xdp.id)).then_some(xdp.id)
    }

    fn lines(&self, link: u32) -> Result<[Line; 2]> {
        let read = |side| Line::read(link, side).context(|| format!("list the tc programs of interface {link}"));
        Ok([read(Side::Ingress)?, read(Side::Egress)?])
    }

    /// Makes `wanted` the first program on the hook, and the only one of ours. The new comes before the old goes.
    fn line_up(&self, link: u32, side: Side, wanted: Option<Program<'_>>) -> io::Result<()> {
        for _ in 0..MOST_STEPS {
            let line = Line::read(link, side)?;
            let place = wanted.and_then(|(_, id)| line.programs.iter().position(|&other| other == id));
            let is_old = |&other: &u32| Some(other) != id(wanted) && self.is_own_program(other);
            let old = line.programs.iter().position(is_old);
            let step = match (wanted, place, old) {
                (Some((new, _)), None, Some(0)) if let Some(old) = self.reopen(line.programs[0]) => {
                    line.replace(old.as_fd(), new)
                }
                (Some((new, _)), None, _) => line.prepend(new),
                // Another has pushed in. The kernel lets a program be in a line only once, so it has to leave first.
                (_, Some(behind @ 1..), _) => line.remove(behind),
                (_, _, Some(old)) => line.remove(old),
                _ => return Ok(()),
            };
            match step {
                Err(error) if error.raw_os_error() != Some(libc::ESTALE) => return Err(error),
                _ => {}
            }
        }
        Err(io::Error::other("another program keeps changing them"))
    }

    fn replace_xdp(&self, link: &Link, program: Option<Program<'_>>) -> Result<()> {
        let (own, name) = (self.own_xdp(link), &link.spec.name);
        if own == id(program) {
            return Ok(());
        }
        if let (Some(xdp), None) = (link.details.xdp, own) {
            return Err(KernelError::ForeignXdp { link: name.clone(), id: xdp.id });
        }
        let only_if_free = if own.is_none() { XDP_FLAGS_UPDATE_IF_NOEXIST } else { 0 };
        let xdp = vec![
            LinkXdp::Fd(program.map_or(NO_PROGRAM, |(fd, _)| fd.as_raw_fd())),
            LinkXdp::Flags(XDP_FLAGS_DRV_MODE | only_if_free),
        ];
        let message = link_message(link.spec.index, vec![LinkAttribute::Xdp(xdp)]);
        match self.route.change(Request::new(libc::RTM_SETLINK, 0, &message)) {
            Err(refusal) if program.is_some() && !refusal.is(libc::ENODEV) && !refusal.is(libc::EPERM) => {
                Err(KernelError::XdpRefused { link: name.clone(), remedy: xdp_remedy(&refusal), refusal })
            }
            other => other.context(|| format!("change the XDP program of {name:?}")),
        }
    }
}

/// What to try before giving up XDP. Drivers agree on no error numbers, but their messages share these words.
fn xdp_remedy(refusal: &Refusal) -> &'static str {
    let message = refusal.to_string().to_lowercase();
    let mentions = |words: &[&str]| words.iter().any(|word| message.contains(word));
    if mentions(&["mtu"]) {
        "lower the MTU, or "
    } else if mentions(&["lro", "gro_hw", "hw-gro", "hw gro"]) {
        "turn off receive offloads (`ethtool -K NAME lro off rx-gro-hw off`), or "
    } else if mentions(&["queue", "channel", "rings"]) {
        "change the number of queues (`ethtool -L NAME`), or "
    } else {
        ""
    }
}
