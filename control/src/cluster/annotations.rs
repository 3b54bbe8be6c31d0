//! The annotations that the gateway reads, and the keys that were probably meant to be one of them.

use strsim::osa_distance;

use crate::config::error::{likely_meant, most_slips, quoted};

pub(crate) const SCHEME: &str = "causeway/scheme";
pub(crate) const ZONES: &str = "causeway/zones";
pub(crate) const DENY: &str = "causeway/deny-source-ranges";
pub(crate) const FORWARDING: &str = "causeway/forwarding";
pub(crate) const HEALTH_CHECK: &str = "causeway/health-check";
pub(crate) const ADDRESSES: &str = "causeway/addresses";
pub(crate) const OURS: [&str; 6] = [SCHEME, ZONES, DENY, FORWARDING, HEALTH_CHECK, ADDRESSES];
pub(crate) const OLD_SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
/// MetalLB's, each with its older name.
pub(crate) const METALLB_ADDRESSES: [&str; 2] = ["metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];
pub(crate) const METALLB_POOL: [&str; 2] = ["metallb.io/address-pool", "metallb.universe.tf/address-pool"];
pub(crate) const METALLB_SHARING: [&str; 2] = ["metallb.io/allow-shared-ip", "metallb.universe.tf/allow-shared-ip"];
/// Holds the selector of a Service that may share its address. From a user it is foreign, and not kept.
pub(crate) const SELECTOR: &str = "spec.selector";
/// Closes a Service, and holds the warning. Only the gateway writes it: from a user it is an unknown key.
pub(crate) const REFUSED: &str = "causeway/refused";

/// Stands for every value but the empty one.
pub(crate) const ANY: &str = "*";
/// Annotations that choose a scheme: the key, the values for internal, and those for internet-facing.
pub(crate) const SCHEMES: [(&str, &[&str], &[&str]); 17] = [
    (SCHEME, &["internal"], &["internet-facing"]),
    ("service.beta.kubernetes.io/aws-load-balancer-scheme", &["internal"], &["internet-facing"]),
    ("service.beta.kubernetes.io/aws-load-balancer-internal", &["true", "0.0.0.0/0"], &["false", ""]),
    ("networking.gke.io/load-balancer-type", &["Internal"], &["External"]),
    ("cloud.google.com/load-balancer-type", &["Internal"], &["External"]),
    ("service.beta.kubernetes.io/azure-load-balancer-internal", &["true"], &["false"]),
    ("service.beta.kubernetes.io/openstack-internal-load-balancer", &["true"], &["false"]),
    ("load-balancer.hetzner.cloud/disable-public-network", &["true"], &["false"]),
    ("service.beta.kubernetes.io/oci-load-balancer-internal", &["true"], &["false"]),
    ("oci-network-load-balancer.oraclecloud.com/internal", &["true"], &["false"]),
    ("service.kubernetes.io/ibm-load-balancer-cloud-provider-ip-type", &["private"], &["public"]),
    ("service.beta.kubernetes.io/alibaba-cloud-loadbalancer-address-type", &["intranet"], &["internet"]),
    ("service.beta.kubernetes.io/alicloud-loadbalancer-address-type", &["intranet"], &["internet"]),
    ("service.kubernetes.io/qcloud-loadbalancer-internal-subnetid", &[ANY], &[""]),
    ("service.beta.kubernetes.io/cce-load-balancer-internal-vpc", &["true"], &["false"]),
    ("service.beta.kubernetes.io/do-loadbalancer-network", &["INTERNAL"], &["EXTERNAL"]),
    ("service.beta.kubernetes.io/scw-loadbalancer-private", &["true"], &["false"]),
];

/// Beside something like our name, any of these words marks a key as an attempt at an access rule.
const ACCESS_WORDS: [&str; 8] = ["scheme", "zone", "deny", "allow", "internal", "private", "source", "range"];

/// What a key is to the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    /// One that is read, and says who may connect.
    Rule,
    /// One that is read, and says something else.
    Setting,
    /// Not read, and may have been meant to keep somebody out. It has the key that it is like, if there is one.
    MissedRule(Option<&'static str>),
    /// Not read, and like this setting.
    MissedSetting(&'static str),
    Foreign,
}

impl Key {
    pub fn of(key: &str, value: &str) -> Self {
        let is_rule = |key| [ZONES, DENY, OLD_SOURCE_RANGES].contains(&key) || SCHEMES.iter().any(|s| s.0 == key);
        if is_rule(key) {
            return Self::Rule;
        } else if OURS
            .iter()
            .chain([METALLB_ADDRESSES, METALLB_POOL, METALLB_SHARING].as_flattened())
            .any(|it| *it == key)
        {
            return Self::Setting;
        }
        let key = key.trim().to_lowercase();
        if key.starts_with("causeway/") {
            return Self::MissedRule(likely_meant(&key, OURS));
        }
        if let Some(name) = after_our_name(&key) {
            match OURS.into_iter().find(|ours| is_like(&name, &letters(last_part(ours)))) {
                Some(meant) if is_rule(meant) => return Self::MissedRule(Some(meant)),
                Some(meant) => return Self::MissedSetting(meant),
                None if ACCESS_WORDS.iter().any(|word| name.contains(word)) => return Self::MissedRule(None),
                None => {}
            }
        }
        missed_cloud_rule(&key, value.trim()).map_or(Self::Foreign, |meant| Self::MissedRule(Some(meant)))
    }

    /// The warning for a key that is not read. `place` is `annotation` or `label`.
    pub fn complaint(self, place: &str, key: &str) -> String {
        let key = quoted(key);
        match self {
            Self::Rule => format!("{key} is a {place}, so the Service admits nobody; make it an annotation"),
            Self::Setting | Self::Foreign => format!("{key} is a {place} and is ignored; make it an annotation"),
            Self::MissedSetting(meant) => format!("{place} {key} is ignored; did you mean `{meant}`?"),
            Self::MissedRule(meant) => {
                let remedy = meant.map_or(format!("ours are {}", OURS.join(", ")), |m| format!("did you mean `{m}`?"));
                format!("{place} {key} is unknown, so the Service admits nobody; {remedy}")
            }
        }
    }
}

/// The items of a list in an annotation.
pub(crate) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).collect()
}

fn last_part(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or(key)
}

/// Every key of every Service comes this way, so the lengths are compared first.
fn is_like(text: &str, known: &str) -> bool {
    let slips = most_slips(known);
    text.len().abs_diff(known.len()) <= slips && osa_distance(text, known) <= slips
}

/// The letters of the key's name, if its prefix or its first word is like `causeway`.
fn after_our_name(key: &str) -> Option<String> {
    let is_gap = |c: char| !c.is_alphanumeric();
    let (prefix, name) = key.rsplit_once('/').or_else(|| key.split_once(is_gap))?;
    prefix.split(is_gap).any(|word| is_like(word, "causeway")).then(|| letters(name))
}

/// Clouds share names such as `load-balancer-type` for other purposes, so under another prefix the value decides.
fn missed_cloud_rule(key: &str, value: &str) -> Option<&'static str> {
    let name = letters(last_part(key));
    if is_like(&name, "loadbalancersourceranges") {
        return Some(OLD_SOURCE_RANGES);
    }
    // Two slips leave at least one of these whole.
    if !["load", "bala", "ncer"].iter().any(|part| key.contains(part)) {
        return None;
    }
    let is_meant = |&&(known, internal, _): &&(&str, &[&str], _)| {
        let known_name = letters(last_part(known));
        // With a word left off, as in `load-balancer` or `load-balancer-internal`, or with another cloud's in front.
        let is_akin = || {
            is_like(&name, &known_name)
                || (name.contains("loadbalancer")
                    && known_name.contains(&name)
                    && (name.contains("internal") || value.eq_ignore_ascii_case("internal")))
                || (name.ends_with("loadbalancerinternal") && known_name.ends_with("loadbalancerinternal"))
        };
        let says_internal = || internal.iter().any(|word| word.eq_ignore_ascii_case(value));
        is_like(&letters(key), &letters(known)) || (says_internal() && is_akin())
    };
    let clouds = SCHEMES.iter().filter(|scheme| scheme.0 != SCHEME);
    clouds.filter(is_meant).map(|scheme| scheme.0).min_by_key(|known| osa_distance(key, known))
}
