//! Finds keys at the wrong indentation. They would be skipped as unknown fields, and could leave a Service open.

use crate::cluster::Kind;
use crate::cluster::annotations::Key;
use crate::config::error::{Fault, likely_meant, quoted};
use crate::config::yaml::{Entry, Node, Value};

const SOURCE_RANGES: &str = "loadBalancerSourceRanges";
/// Fields of a Service's `spec` that keep nobody out, and that Kubernetes has nowhere else in a Service.
const SPEC_FIELDS: [&str; 8] = [
    "clusterIP",
    "clusterIPs",
    "externalIPs",
    "externalTrafficPolicy",
    "healthCheckNodePort",
    "internalTrafficPolicy",
    "loadBalancerIP",
    "sessionAffinity",
];

/// Where a mapping stands in its object.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Top,
    Metadata,
    Spec,
    Elsewhere,
}

/// A misplaced access rule is an error. Any other misplaced field goes into `ignored`.
pub(super) fn check(object: &Node, kind: Option<Kind>, ignored: &mut Vec<Fault>) -> Result<(), Fault> {
    walk(object, Place::Top, kind == Some(Kind::Service), ignored)
}

/// For a list of objects, or a document that is no object: the rule may have slipped out of the one before it.
pub(super) fn check_top(document: &Node) -> Result<(), Fault> {
    document.entries().iter().try_for_each(|entry| check_rule(entry, Place::Top, false))
}

fn walk(node: &Node, place: Place, is_service: bool, ignored: &mut Vec<Fault>) -> Result<(), Fault> {
    if let Value::List(items) = &node.value {
        return items.iter().try_for_each(|item| walk(item, Place::Elsewhere, is_service, ignored));
    }
    for entry in node.entries() {
        let inner = match (place, entry.key()) {
            // A Service's own draw their warnings from its plan, and a cluster copies its labels to its slices.
            (Place::Metadata, "labels" | "managedFields") => continue,
            (Place::Metadata, "annotations") if is_service => continue,
            (Place::Metadata, "annotations") => Place::Elsewhere,
            (Place::Top, "metadata") => Place::Metadata,
            (Place::Top, "spec") if is_service => Place::Spec,
            (Place::Spec, SOURCE_RANGES) => continue,
            (_, "annotations") if entry.value.text().is_none() => {
                return Err(Fault::at(entry.line(), "`annotations` is misplaced; indent it under `metadata`"));
            }
            // A slice may have thousands, and a line that is added at the end falls into the last.
            (Place::Top, "endpoints") if !is_service => {
                entry.value.items().last().map_or(Ok(()), check_top)?;
                continue;
            }
            _ => Place::Elsewhere,
        };
        check_rule(entry, place, is_service)?;
        if is_service && place != Place::Spec && SPEC_FIELDS.contains(&entry.key()) {
            ignored.push(Fault::at(entry.line(), format!("`{}` is ignored here; indent it under `spec`", entry.key())));
        }
        walk(&entry.value, inner, is_service, ignored)?;
    }
    Ok(())
}

fn check_rule(entry: &Entry, place: Place, is_service: bool) -> Result<(), Fault> {
    let (key, owner) = (entry.key(), if is_service { "" } else { "a Service's " });
    let letters = key.to_lowercase().replace(['-', '_'], "");
    let is_like_the_field = !key.contains('/')
        && (letters.contains("sourcerange")
            || letters.starts_with("loadbalancersource")
            || (key.len() > 20 && likely_meant(key, [SOURCE_RANGES]).is_some()));
    let message = match Key::of(key, entry.value.text().unwrap_or_default()) {
        _ if key == SOURCE_RANGES => format!("`{key}` is misplaced; indent it under {owner}`spec`"),
        _ if is_like_the_field => {
            let home = if place == Place::Spec { String::new() } else { format!(", under {owner}`spec`") };
            format!("unknown key {}; did you mean `{SOURCE_RANGES}`{home}?", quoted(key))
        }
        Key::Rule | Key::MissedRule(_) => {
            format!("{} is misplaced; indent it under {owner}`metadata.annotations`", quoted(key))
        }
        _ => return Ok(()),
    };
    Err(Fault::at(entry.line(), message))
}
