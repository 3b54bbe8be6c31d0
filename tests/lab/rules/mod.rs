//! Nothing gets round an access rule: no framing, no way in, and no kill.

mod framing;
mod lasting;
mod oracle;
mod ways_in;
mod ways_out;

use causeway_lab::{Dual, Netns, plan};

/// A link of the gateway's that no config lists: its end, and the other.
const GATEWAY_GUEST: Dual = Dual::new([172, 30, 0, 1], [0xfd00, 0x30, 0, 0], 1);
const GUEST: Dual = Dual::new([172, 30, 0, 2], [0xfd00, 0x30, 0, 0], 2);
/// On the gateway's `lo`.
const LOOPBACK: Dual = Dual::new([198, 19, 0, 1], [0x2001, 0xdb8, 0x19, 0], 1);

/// What another proxy would do: whatever `matches` selects goes to backend "a".
pub fn dnat(gateway: &Netns, matches: &[&str]) {
    let rule = |selector: &&str| {
        let [v4, v6] = plan::A.ports(plan::BACKEND_PORT);
        let rule = |family, to| format!("meta l4proto {{tcp, udp}} {selector} dnat {family} to {to}\n");
        rule("ip", v4) + &rule("ip6", v6)
    };
    let rules: String = matches.iter().map(rule).collect();
    gateway.nft(&format!("table inet proxy {{ chain in {{ type nat hook prerouting priority dstnat\n{rules}}}\n}}"));
}
