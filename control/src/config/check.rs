//! Checks of one key against another. Each walks the config and its YAML side by side, to name the line at fault.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use causeway_dataplane::spec::{Scheme, ZoneSpec};
use causeway_runtime::dpdk::MOST_DEVICES;

use super::error::{Fault, likely_meant, quoted};
use super::field::Field;
use super::{ApiAccess, Attach, Config, ZoneConfig, find_interface, name_matches};

pub(super) const AN_INTERFACE: &str = "`interfaces: [{name: eth0, scheme: internal}]`";

type Checked = Result<(), Fault>;

pub(super) fn all(config: &Config, root: &Field) -> Checked {
    let checks = [
        interfaces,
        devices,
        restrictions,
        zones,
        clients,
        access,
        egress,
        service_ranges,
        process,
        pools,
        replication,
        announce,
    ];
    checks.iter().try_for_each(|check| check(config, root))
}

fn ensure(holds: bool, fault: impl FnOnce() -> Fault) -> Checked {
    if holds { Ok(()) } else { Err(fault()) }
}

fn filled(list: &Field) -> Checked {
    let fault = || list.fault(format!("{} is an empty list; add at least one entry", list.name()));
    ensure(list.items().next().is_some(), fault)
}

/// Checks a name or pattern by which `owner` refers to entries of `interfaces`.
fn listed(config: &Config, owner: &str, name: &str, field: &Field) -> Checked {
    let names: Vec<_> = config.interfaces.iter().map(|interface| interface.name.as_str()).collect();
    ensure(names.iter().any(|other| name_matches(other, name) || name_matches(name, other)), || {
        let (name, names) = (quoted(name), names.join(", "));
        field.fault(format!(
            "{owner} names interface {name}, which is not in `interfaces` ({names}); correct the name, or list it there"
        ))
    })
}

fn interfaces(config: &Config, root: &Field) -> Checked {
    let absent = || root.fault(format!("the config has no `interfaces`; add {AN_INTERFACE}"));
    let list = root.get("interfaces").ok_or_else(absent)?;
    filled(&list)?;
    for (index, (interface, field)) in config.interfaces.iter().zip(list.items()).enumerate() {
        let name = &interface.name;
        let fault = |key, text: &str| field.at(key).fault(format!("interface {} {text}", quoted(name)));
        ensure(name != "lo", || fault("name", "cannot be listed, as the host is always served; remove it"))?;
        for other in config.interfaces[..index].iter().map(|other| &other.name) {
            let hides = other == name || (name_matches(other, name) && !(name.contains('*') && other.contains('?')));
            let remedy = "and the first match wins; remove it, or list it first";
            ensure(!hides, || fault("name", &format!("is already matched by {}, {remedy}", quoted(other))))?;
        }
        ensure(interface.scheme == Scheme::InternetFacing || interface.internal_sources.is_empty(), || {
            let text = "is internal for every source, so `internalSources` would narrow nothing; \
                        remove it, or write `scheme: internet-facing`";
            fault("internalSources", text)
        })?;
    }
    Ok(())
}

fn devices(config: &Config, root: &Field) -> Checked {
    let mut owners = BTreeMap::new();
    for (interface, field) in config.interfaces.iter().zip(root.at("interfaces").items()) {
        let fault = |key, text: &str| field.at(key).fault(format!("interface {} {text}", quoted(&interface.name)));
        let Some(device) = &interface.device else {
            let text = "has `attach: dpdk` and no `device`; add a PCI address, or a virtual device such as net_memif0";
            ensure(interface.attach != Attach::Dpdk, || fault("attach", text))?;
            continue;
        };
        ensure(interface.attach == Attach::Dpdk, || {
            fault("device", "has a `device`; add `attach: dpdk`, or remove it")
        })?;
        ensure(!interface.is_pattern(), || fault("name", "is a pattern, and a device takes one name; write that"))?;
        if let Some(other) = owners.insert(&device.name, &interface.name) {
            return Err(fault("device", &format!("has the same device as {}; give each its own", quoted(other))));
        }
        let text = format!("is one more than the {MOST_DEVICES} that can have `attach: dpdk`; serve it in another way");
        ensure(owners.len() <= MOST_DEVICES, || fault("attach", &text))?;
    }
    Ok(())
}

/// In these sections an absent list admits more than an empty one, and a key with no value could be meant as either.
fn restrictions(_: &Config, root: &Field) -> Checked {
    let zones = root.get("zones").into_iter().flat_map(|zones| zones.named()).map(|(_, zone)| zone);
    let sections = zones.chain(root.get("nodePorts")).chain(root.get("externalIPs"));
    let blank = sections.flat_map(|section| section.keys()).find(|(_, list)| list.is_null());
    let expected =
        |is_flag| if is_flag { "`true`, or remove the key" } else { "a list, `[]` for none, or remove the key" };
    blank.map_or(Ok(()), |(key, value)| Err(value.expected(expected(key == "ipsec"))))
}

fn zones(config: &Config, root: &Field) -> Checked {
    for (zone, (name, body)) in config.zones.iter().zip(root.at("zones").named()) {
        let owner = format!("zone {}", quoted(&zone.name));
        for (interface, field) in zone.interfaces.iter().flatten().zip(body.at("interfaces").items()) {
            listed(config, &owner, interface, &field)?;
        }
        ensure(zone.interfaces.is_some() || zone.sources.is_some() || zone.clients.is_some() || zone.ipsec, || {
            name.fault(format!("{owner} gives no list, so it would hold everybody; add `interfaces` or `sources`"))
        })?;
    }
    Ok(())
}

fn clients(config: &Config, root: &Field) -> Checked {
    let mut owners = BTreeMap::new();
    for ((name, ranges), (_, list)) in config.clients.iter().zip(root.at("clients").named()) {
        for (range, field) in ranges.iter().zip(list.items()) {
            let owner = *owners.entry(range).or_insert(name);
            ensure(owner == name, || field.expected(format!("another: {} has it already", quoted(owner))))?;
        }
    }
    Ok(())
}

fn access(config: &Config, root: &Field) -> Checked {
    // Its entries may have lost their indentation, or have been commented out one by one.
    if let Some((_, blank)) = root.keys().find(|(key, value)| *key == "access" && value.is_null()) {
        return Err(blank.expected("each zone with its grants, or `{}` to restrict nobody"));
    }
    let names = || config.zones.iter().map(|zone| zone.name.as_str());
    for ((zone, _), (key, grants)) in config.access.iter().zip(root.at("access").named()) {
        let owner = format!("`access` names zone {}", quoted(zone));
        let found = config.zones.iter().find(|it| it.name == *zone).ok_or_else(|| {
            let remedy =
                likely_meant(zone, names()).map_or("define it there".into(), |it| format!("did you mean `{it}`?"));
            key.fault(format!("{owner}, which is not in `zones`; {remedy}"))
        })?;
        ensure(found.interfaces.is_some() || found.sources.is_some(), || {
            key.fault(format!(
                "{owner}, which does not say where its clients come from; give it `interfaces` or `sources`"
            ))
        })?;
        for grant in grants.items() {
            ensure(grant.keys().next().is_some(), || {
                grant.expected("what it grants, as in `{namespaces: [staging]}`")
            })?;
            for (_, value) in grant.keys() {
                let is_filled = value.items().next().is_some() || value.keys().next().is_some();
                ensure(is_filled, || {
                    value.fault(format!("{} has no value; give one, or remove the entry", value.name()))
                })?;
            }
        }
    }
    let is_ruled =
        |zone: &&ZoneConfig| zone.clients.is_some() || config.access.iter().any(|(name, _)| *name == zone.name);
    ensure(config.zones.iter().filter(is_ruled).count() <= ZoneSpec::MOST_RULED, || {
        root.at("zones").fault(format!("over {} zones have `clients` or `access`; merge some", ZoneSpec::MOST_RULED))
    })
}

fn egress(config: &Config, root: &Field) -> Checked {
    for (rule, field) in config.egress.iter().zip(root.at("egress").items()) {
        filled(&field.at("from"))?;
        listed(config, "an egress rule", &rule.interface, &field.at("interface"))?;
    }
    Ok(())
}

fn service_ranges(config: &Config, root: &Field) -> Checked {
    for (net, field) in config.service_cidrs.iter().zip(root.at("serviceCIDRs").items()) {
        ensure(net.prefix_len() > 0, || field.expected("the range that ClusterIPs come from, not every address"))?;
        ensure(!config.cluster_cidrs.iter().any(|pods| net.contains(pods)), || {
            let harm = "whose pods could not be reached; correct either";
            field.fault(format!("the service range {net} covers a range of `clusterCIDRs`, {harm}"))
        })?;
    }
    Ok(())
}

/// The keys of `dpd` itself: its folders, workers, probes and listeners.
fn process(config: &Config, root: &Field) -> Checked {
    let Config { workers, probes, .. } = config;
    ensure(config.data_dir != config.state_dir, || {
        root.at("dataDir").expected("another folder than `stateDir`; it may lie inside that")
    })?;
    for (index, (core, field)) in workers.cores.iter().zip(root.at("workers.cores").items()).enumerate() {
        ensure(!workers.cores[..index].contains(core), || {
            field.fault(format!("`workers.cores` names CPU {core} twice; each worker needs its own"))
        })?;
    }
    ensure(probes.timeout <= probes.interval, || {
        root.at("probes.timeout").expected(format!("a time from 10ms to the interval, {:?}", probes.interval))
    })?;
    let (Some(a), Some(b)) = (config.healthz_bind_address, config.metrics_bind_address) else { return Ok(()) };
    let overlap = a.ip() == b.ip() || a.ip().is_unspecified() || b.ip().is_unspecified();
    ensure(!overlap || a.port() != b.port() || a.port() == 0, || {
        let field = root.get("metricsBindAddress").unwrap_or_else(|| root.at("healthzBindAddress"));
        field.fault(format!("`healthzBindAddress` and `metricsBindAddress` share port {}; change one", a.port()))
    })
}

fn pools(config: &Config, root: &Field) -> Checked {
    let ranges = config.cluster_cidrs.iter().chain(&config.service_cidrs);
    let mut taken: Vec<(RangeInclusive<IpAddr>, String)> =
        ranges.map(|net| (net.network()..=net.broadcast(), format!("the cluster's {net}"))).collect();
    let pools = &config.fleet.pools;
    for (index, (pool, field)) in pools.iter().zip(root.at("fleet.pools").items()).enumerate() {
        ensure(config.api != ApiAccess::None, || {
            field.fault("`fleet.pools` needs an API server to write addresses to; set `kubeconfig`")
        })?;
        let is_unique = pools[..index].iter().all(|other| other.name != pool.name);
        ensure(is_unique, || field.at("name").expected("a name that no other pool has"))?;
        filled(&field.at("addresses"))?;
        for (span, field) in pool.addresses.iter().zip(field.at("addresses").items()) {
            let (first, last) = (span.start(), span.end());
            if let Some((_, what)) = taken.iter().find(|(other, _)| first <= other.end() && other.start() <= last) {
                return Err(field.expected(format!("a range that does not overlap {what}")));
            }
            taken.push((span.clone(), format!("{first}-{last}, already in a pool")));
        }
    }
    Ok(())
}

fn replication(config: &Config, root: &Field) -> Checked {
    ensure(config.fleet.replication.is_none() || config.api != ApiAccess::None, || {
        root.at("fleet.replication")
            .fault("`fleet.replication` needs an API server to find its peers by; set `kubeconfig`")
    })
}

fn announce(config: &Config, root: &Field) -> Checked {
    let (Some(announce), section) = (&config.fleet.announce, root.at("fleet.announce")) else { return Ok(()) };
    for (name, field) in announce.interfaces.iter().zip(section.at("interfaces").items()) {
        listed(config, "`fleet.announce`", name, &field)?;
    }
    for (name, field) in announce.service_range.iter().zip(section.at("serviceRange").items()) {
        listed(config, "`fleet.announce`", name, &field)?;
        ensure(find_interface(&config.interfaces, name).is_none_or(|found| found.has_internal_side()), || {
            field.expected("an internal interface: the service range never answers the internet")
        })?;
    }
    ensure(!announce.interfaces.is_empty() || !announce.service_range.is_empty(), || {
        section.fault("`fleet.announce` names no interface; add `interfaces: [NAME]`, or remove it")
    })
}
