//! Attaches our programs to a link, so that they outlive the process and never displace anyone else's.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{MutexGuard, PoisonError};

use netlink_packet_route::link::{LinkAttribute, LinkXdp};

use super::Kernel;
use super::error::{Context, KernelError, Refusal, Result, tolerate};
use super::filters::{Claim, Filters, add_qdisc, remove_qdisc};
use super::host_port::is_host_port;
use super::links::{AttachedXdp, Link, XdpMode, link_message};
use super::netlink::Request;

const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;
const XDP_FLAGS_DRV_MODE: u32 = 4;
const NO_PROGRAM: RawFd = -1;

/// A loaded program, and the kernel's id for it.
pub type Program<'a> = (BorrowedFd<'a>, u32);

/// What a link should run. Except on the host port, `xdp` needs one of the others beside it.
///
/// Other filters on the link see a packet only if ours returns `TC_ACT_UNSPEC`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Programs<'a> {
    pub xdp: Option<Program<'a>>,
    pub ingress: Option<Program<'a>>,
    pub egress: Option<Program<'a>>,
}

/// A link's hooks as they are now.
struct Hooks {
    link: Link,
    filters: [Filters; 2],
    claim: Claim,
    /// The attached XDP program, if it is ours.
    own_xdp: Option<u32>,
}

impl Hooks {
    fn has_own_filter(&self) -> bool {
        self.filters.iter().any(|side| side.own.is_some())
    }
}

impl Kernel {
    /// Makes `programs` our only ones on the link. Each replaces its predecessor with no gap between them.
    ///
    /// On failure nothing is left on a hook that had nothing of ours, though a tc program may have been replaced.
    pub fn attach(&self, link: u32, programs: Programs<'_>) -> Result<()> {
        match self.try_attach(link, programs) {
            // A network plugin hooks a new link at the same moment as we do, and may add the qdisc first.
            Err(error) if error.is(libc::EEXIST) => self.try_attach(link, programs),
            other => other,
        }
    }

    fn try_attach(&self, link: u32, programs: Programs<'_>) -> Result<()> {
        let tc = [programs.ingress, programs.egress];
        let wants_tc = tc.iter().any(Option::is_some);
        let wanted_xdp = programs.xdp.map(|(_, id)| id);
        if !wants_tc && wanted_xdp.is_none() {
            return self.detach(link);
        }
        let hooks = self.hooks(link, wanted_xdp)?;
        let name = &hooks.link.spec.name;
        if wanted_xdp.is_some() {
            if let (Some(xdp), None) = (hooks.link.details.xdp, hooks.own_xdp) {
                return Err(KernelError::ForeignXdp { link: name.clone(), id: xdp.id });
            }
            if !wants_tc && !is_host_port(&hooks.link) {
                return Err(KernelError::XdpWithoutFilter { link: name.clone() });
            }
        }

        // The filters go first and name both XDP programs, so that whichever a kill leaves attached is known as ours.
        let makes_qdisc = wants_tc && !hooks.has_own_filter() && !self.has_clsact(&hooks.link)?;
        let mut claim = Claim { qdisc: hooks.claim.qdisc || makes_qdisc, xdp: Vec::from_iter(hooks.own_xdp) };
        claim.xdp.extend(wanted_xdp.filter(|_| wanted_xdp != hooks.own_xdp));
        let mut requests = Vec::from_iter(makes_qdisc.then(|| add_qdisc(link)));
        requests.extend(hooks.filters.iter().zip(tc).filter_map(|(side, program)| Some(side.put(program?.0, &claim))));
        let attach = || {
            if wants_tc {
                self.route.change_together(&requests).context(|| format!("attach tc programs to {name:?}"))?;
            }
            self.replace_xdp(&hooks, programs.xdp)
        };
        if let Err(error) = attach() {
            self.undo(&hooks, makes_qdisc && !error.is(libc::EEXIST));
            return Err(error);
        }
        self.claims().insert(link, claim);

        for (side, _) in hooks.filters.iter().zip(tc).filter(|(side, program)| side.own.is_some() && program.is_none())
        {
            self.route.change(side.remove()).context(|| format!("remove a tc program from {name:?}"))?;
        }
        Ok(())
    }

    /// Whether exactly `programs` are ours on the link. If not, `attach` repairs it.
    pub fn is_attached(&self, link: u32, programs: Programs<'_>) -> Result<bool> {
        let id = |program: Option<Program<'_>>| program.map(|(_, id)| id);
        let hooks = match self.hooks(link, id(programs.xdp)) {
            Err(error) if error.is_link_gone() => return Ok(false),
            other => other?,
        };
        let running = hooks.filters.each_ref().map(|side| side.own.as_ref().map(|own| own.program));
        Ok(running == [id(programs.ingress), id(programs.egress)] && hooks.own_xdp == id(programs.xdp))
    }

    /// Removes our programs, and the qdisc if we made it and nobody else uses it. The link need not exist.
    pub fn detach(&self, link: u32) -> Result<()> {
        let detach = || {
            let hooks = self.hooks(link, None)?;
            // XDP goes first, while the filters still say that it is ours.
            self.replace_xdp(&hooks, None)?;
            let requests = if hooks.claim.qdisc && !hooks.filters.iter().any(|side| side.has_foreign) {
                // The qdisc may have gone with our filters, or been swapped for another kind.
                let present = hooks.has_own_filter() || self.hook_qdiscs()?.contains(&(link, "clsact".into()));
                Vec::from_iter(present.then(|| remove_qdisc(link)))
            } else {
                hooks.filters.iter().filter(|side| side.own.is_some()).map(Filters::remove).collect()
            };
            requests.into_iter().try_for_each(|request| {
                tolerate(self.route.change(request), &[libc::ENOENT])
                    .context(|| format!("remove the tc programs from {:?}", hooks.link.spec.name))
            })
        };
        match detach() {
            Err(error) if !error.is_link_gone() => return Err(error),
            _ => self.claims().remove(&link),
        };
        Ok(())
    }

    /// Every link that has something of ours on it, whichever process put it there. The host port is among them.
    pub fn hooked_links(&self) -> Result<Vec<u32>> {
        let claims = self.all_claims()?;
        let programs: BTreeSet<u32> = claims.values().flat_map(|claim| &claim.xdp).copied().collect();
        let mut hooked = Vec::new();
        for link in self.links()? {
            let index = link.spec.index;
            let own_xdp = link.details.xdp.filter(|xdp| is_host_port(&link) || programs.contains(&xdp.id));
            if claims.contains_key(&index) {
                hooked.push(index);
            } else if let Some(xdp) = own_xdp {
                // The filters that name it may be gone or renamed by the time that the caller comes to this link.
                self.claims().insert(index, Claim { qdisc: false, xdp: vec![xdp.id] });
                hooked.push(index);
            }
        }
        Ok(hooked)
    }

    /// Whether the link's XDP program is one that a `dpd` attached.
    pub fn has_own_xdp(&self, link: u32) -> Result<bool> {
        Ok(self.hooks(link, None)?.own_xdp.is_some())
    }

    /// `loaded` is an XDP program that the caller holds, and so knows to be ours.
    fn hooks(&self, index: u32, loaded: Option<u32>) -> Result<Hooks> {
        let link = self.link(index)?;
        let filters = self.filters(index)?;
        let remembered = self.claims().get(&index).cloned().unwrap_or_default();
        let claim = filters.iter().flat_map(|side| &side.own).fold(remembered, |claim, own| claim.merge(&own.claim));
        let mut hooks = Hooks { link, filters, claim, own_xdp: None };
        if let Some(AttachedXdp { id, mode: XdpMode::Native }) = hooks.link.details.xdp {
            let ours = loaded == Some(id)
                || hooks.claim.xdp.contains(&id)
                || is_host_port(&hooks.link)
                // With this link's filters deleted while no `dpd` ran, another link's may still name the program.
                || (!hooks.has_own_filter() && self.all_claims()?.values().any(|claim| claim.xdp.contains(&id)));
            hooks.own_xdp = ours.then_some(id);
        }
        Ok(hooks)
    }

    fn all_claims(&self) -> Result<HashMap<u32, Claim>> {
        let mut claims = self.claims().clone();
        for (link, _) in self.hook_qdiscs()? {
            for own in self.filters(link)?.into_iter().filter_map(|side| side.own) {
                let known = claims.remove(&link).unwrap_or_default();
                claims.insert(link, known.merge(&own.claim));
            }
        }
        Ok(claims)
    }

    fn claims(&self) -> MutexGuard<'_, HashMap<u32, Claim>> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_clsact(&self, link: &Link) -> Result<bool> {
        match self.hook_qdiscs()?.into_iter().find(|(index, _)| *index == link.spec.index) {
            // The older `ingress` qdisc would accept our egress filter, and run it on ingress.
            Some((_, kind)) if kind != "clsact" => {
                Err(KernelError::ForeignQdisc { link: link.spec.name.clone(), kind })
            }
            found => Ok(found.is_some()),
        }
    }

    fn replace_xdp(&self, hooks: &Hooks, program: Option<Program<'_>>) -> Result<()> {
        if hooks.own_xdp == program.map(|(_, id)| id) {
            return Ok(());
        }
        let name = &hooks.link.spec.name;
        let only_if_free = if hooks.own_xdp.is_none() { XDP_FLAGS_UPDATE_IF_NOEXIST } else { 0 };
        let xdp = vec![
            LinkXdp::Fd(program.map_or(NO_PROGRAM, |(fd, _)| fd.as_raw_fd())),
            LinkXdp::Flags(XDP_FLAGS_DRV_MODE | only_if_free),
        ];
        let message = link_message(hooks.link.spec.index, vec![LinkAttribute::Xdp(xdp)]);
        match self.route.change(Request::new(libc::RTM_SETLINK, 0, &message)) {
            Err(refusal) if program.is_some() && !refusal.is(libc::ENODEV) && !refusal.is(libc::EPERM) => {
                Err(KernelError::XdpRefused { link: name.clone(), remedy: xdp_remedy(&refusal), refusal })
            }
            other => other.context(|| format!("change the XDP program of {name:?}")),
        }
    }

    /// Takes back what a failed `attach` added. The caller reports that failure, so any here goes unsaid.
    fn undo(&self, before: &Hooks, made_qdisc: bool) {
        if before.own_xdp.is_some() && !before.has_own_filter() {
            // The new filters are the only record that the XDP program is ours.
            return;
        }
        let link = before.link.spec.index;
        let unshared = || self.filters(link).is_ok_and(|sides| !sides.iter().any(|side| side.has_foreign));
        let requests = if made_qdisc && unshared() {
            vec![remove_qdisc(link)]
        } else {
            before.filters.iter().filter(|side| side.own.is_none()).map(Filters::remove).collect()
        };
        for request in requests {
            let _ = self.route.change(request);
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
