//! Keeps two rules last in iptables' `FORWARD` chain while its policy is `DROP`, as Docker and ufw leave it.
//!
//! kube-proxy adds an accept for its traffic there too. Ours come last, so that every explicit drop wins:
//!
//! ```text
//! -A FORWARD -m connlabel --label 117 -j ACCEPT    # questions
//! -A FORWARD -i causeway0 -j ACCEPT                # packets of open flows that the kernel routes
//! ```

use super::survey::Chain;
use super::{LABEL, OURS, Survey};
use crate::kernel::error::{Context, Refusal, Result, attempt_all};
use crate::kernel::netlink::{NETFILTER_HEADER_LEN, attribute};
use crate::kernel::nftables::{Nftables, Rule, Table, comment};
use crate::kernel::{KERNEL_END, Kernel};

const TABLE: &str = "filter";
const CHAIN: &str = "FORWARD";

fn rules() -> [Rule; 2] {
    let label = [&LABEL.to_ne_bytes()[..], &[0; 6]].concat();
    let routed = Rule::default().meta(libc::NFT_META_IIFNAME).is(format!("{KERNEL_END}\0").as_bytes());
    [Rule::default().xt_match("connlabel", &label).accept(), routed.accept()]
}

impl Kernel {
    /// Puts the rules in their place where they are needed and `are_wanted`, and removes them from any other.
    pub fn keep_last_accept(&self, survey: &Survey, are_wanted: bool) -> Result<()> {
        let of_iptables = survey
            .hooked
            .iter()
            .filter(|it| it.family != libc::NFPROTO_INET && (&*it.table, &*it.name) == (TABLE, CHAIN));
        let keep_in = |chain: &Chain| {
            let table = Table { family: chain.family, name: TABLE };
            keep(&mut self.nftables.lock(), table, are_wanted && chain.drops_by_policy)
                .context(|| format!("keep our accept last in the chain `{chain}`"))
        };
        attempt_all(of_iptables.map(keep_in))
    }
}

fn keep(nftables: &mut Nftables, table: Table<'_>, are_wanted: bool) -> Result<(), Refusal> {
    // `iptables-restore` turns the note into a match.
    let (note, name) = (comment(OURS), format!("{OURS}\0"));
    let parse = |payload: &[u8]| {
        let get = |kind| attribute(payload.get(NETFILTER_HEADER_LEN..)?, kind);
        let names_us = |steps: &[u8]| {
            steps.windows(name.len() + 4).any(|it| it[4..] == *name.as_bytes() && it[2..4] == 3u16.to_ne_bytes())
        };
        Some((get(3)?.to_vec(), get(7) == Some(&note) || get(4).is_some_and(names_us)))
    };
    let found = nftables.socket()?.dump(table.list_rules(Some(CHAIN)), parse)?;
    let wanted = Vec::from_iter(rules().into_iter().filter(|_| are_wanted));
    let ours = Vec::from_iter(found.iter().filter(|(_, is_ours)| *is_ours));
    if ours.len() == wanted.len() && found.iter().rev().take(wanted.len()).all(|(_, is_ours)| *is_ours) {
        return Ok(());
    }
    let removals = ours.iter().map(|(handle, _)| table.remove_rule(CHAIN, handle));
    nftables.commit(removals.chain(wanted.into_iter().map(|rule| table.noted_rule(CHAIN, rule, &note))).collect())
}
