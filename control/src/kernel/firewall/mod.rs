//! Lets the host's netfilter judge each new flow as it would under kube-proxy.
//!
//! `survey` finds out whether it could refuse one. If so, the table of `questions` takes the workers' questions through it,
//! and `last_accept` lets those past a bare `DROP` policy. `legacy` does what it can of both for iptables' older kind.
//!
//! A packet that is already translated would be the wrong question: it lacks `ct status dnat` and kube-proxy's mark,
//! and would leave a conntrack entry. So the worker keeps the first packet, and injects a stand-in where that arrived.
//! It names the chosen backend. Our nftables table gives it a conntrack zone of its own, really translates it, and
//! after every other chain logs it to the worker's socket and drops it. The report releases the packet, and brings its
//! marks. No report within a second means `firewall`.

mod last_accept;
mod legacy;
mod questions;
mod survey;

pub use self::legacy::Legacy;
pub use self::questions::{Explainer, Questions, open_reports};
pub use self::survey::Survey;

/// The conntrack label that a question bears in the forward hook.
const LABEL: u16 = 117;
/// The comment on our rules in others' tables.
const OURS: &str = "causeway";
/// kube-proxy's chain, which accepts what has its mark.
const KUBE_FORWARD: &str = "KUBE-FORWARD";
