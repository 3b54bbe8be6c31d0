//! The older kind of iptables, which announces no change and has no netlink. Whatever table of it is there may refuse.

use std::io;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{KUBE_FORWARD, LABEL, OURS};
use crate::kernel::KERNEL_END;

/// Each family's list of tables, and its command.
const FAMILIES: [(&str, &str); 2] = [("ip_tables_names", "iptables-legacy"), ("ip6_tables_names", "ip6tables-legacy")];
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

/// Keeps the rules of `last_accept` last, by running the commands on a thread: they may wait for a lock.
#[derive(Default)]
pub struct Legacy {
    last_look: Option<Instant>,
    looking: Option<JoinHandle<()>>,
    accepts_masqueraded: Arc<AtomicBool>,
}

/// Only root may read the list. For anybody else, the table that can refuse is taken to be there.
fn names_in(list: &str) -> String {
    let unread = |error: io::Error| if error.kind() == io::ErrorKind::NotFound { "" } else { "filter" }.into();
    std::fs::read_to_string(format!("/proc/thread-self/net/{list}")).unwrap_or_else(unread)
}

/// No rule of the NAT table can drop, so it is left out.
fn tables_in(list: &str) -> Vec<String> {
    names_in(list).lines().filter(|&name| name != "nat").map(String::from).collect()
}

impl Legacy {
    /// The tables that are there, each after its command.
    pub fn tables() -> Vec<String> {
        let of = |(list, command)| tables_in(list).into_iter().map(move |table| format!("{command} -t {table}"));
        FAMILIES.into_iter().flat_map(of).collect()
    }

    pub fn has_nat() -> bool {
        FAMILIES.iter().any(|(list, _)| names_in(list).lines().any(|name| name == "nat"))
    }

    /// Whether kube-proxy's rules were there at the last look.
    pub fn accepts_masqueraded(&self) -> bool {
        self.accepts_masqueraded.load(Ordering::SeqCst)
    }

    /// Starts a look at the rules, unless the last was just now. The first is waited for, since nothing is known until then.
    pub fn follow(&mut self, are_wanted: bool) {
        let is_due = self.last_look.is_none_or(|since| since.elapsed() > BETWEEN_LOOKS);
        if is_due && self.looking.as_ref().is_none_or(JoinHandle::is_finished) && !Self::tables().is_empty() {
            let found = self.accepts_masqueraded.clone();
            let look = move || found.store(Self::keep_last_accept(are_wanted), Ordering::SeqCst);
            match self.last_look.replace(Instant::now()) {
                None => look(),
                Some(_) => self.looking = std::thread::Builder::new().spawn(look).ok(),
            }
        }
    }

    /// Says whether kube-proxy's rules are there. On a host without the commands it does nothing.
    pub fn keep_last_accept(are_wanted: bool) -> bool {
        let filtering = FAMILIES.into_iter().filter(|(list, _)| tables_in(list).iter().any(|table| table == "filter"));
        filtering.filter_map(|(_, command)| keep(command, are_wanted)).fold(false, |any, has| any | has)
    }
}

fn keep(command: &str, are_wanted: bool) -> Option<bool> {
    let run = |arguments: &str| {
        let output =
            Command::new(command).args(["-w", "1"]).args(arguments.split(' ')).stdin(Stdio::null()).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let (listing, ending) = (run("-S FORWARD")?, format!("-m comment --comment {OURS} -j ACCEPT"));
    let rules = [format!("FORWARD -m connlabel --label {LABEL} {ending}"), format!("FORWARD -i {KERNEL_END} {ending}")];
    let wanted = if are_wanted && listing.starts_with("-P FORWARD DROP") { &rules[..] } else { &[] };
    let is_ours = |line: &&str| line.ends_with(&ending);
    let (ours, last) = (listing.lines().filter(is_ours).count(), listing.lines().rev().take_while(is_ours).count());
    if (ours, last) != (wanted.len(), wanted.len()) {
        // The new ones come first, and a deletion takes the earliest of its kind.
        wanted.iter().try_for_each(|rule| run(&format!("-A {rule}")).map(drop))?;
        for line in listing.lines().filter(is_ours) {
            run(&format!("-D {}", rules[usize::from(line.contains(KERNEL_END))]))?;
        }
    }
    Some(listing.contains(KUBE_FORWARD))
}
