//! Reads Kubernetes objects from files and folders.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::file_watch::{Found, Stamp, scan};
use super::tree::Tree;
use super::wire::Document;
use super::{Kind, Manifest, Object, Update};
use crate::config::error::{Fault, likely_meant, quoted};
use crate::config::yaml::{Documents, Node, Value};
use crate::config::{ConfigError, text};

const MAX_FILE_MEBIBYTES: u64 = 64;

/// Reads every manifest once. A broken one is an error.
pub fn load(paths: &[PathBuf]) -> Result<Update, ConfigError> {
    let (manifests, errors) = Reader::default().read(paths);
    errors.into_iter().next().map_or(Ok(Update::Manifests(manifests)), Err)
}

/// Reads `text` as if it stood in the file `path`.
pub fn parse(text: &str, path: &Path) -> Result<Vec<Object>, ConfigError> {
    let mut objects = Vec::new();
    for (start, part) in json_stream(text) {
        let mut read = || Documents::new(part).try_for_each(|document| collect(&document?, None, &mut objects));
        read().map_err(|mut fault| {
            fault.line = fault.line.map(|line| line + text::line_after(&text.as_bytes()[..start]) - 1);
            fault.seen_in(text).in_file(path)
        })?;
    }
    Ok(objects)
}

/// Reads manifests again and again, parsing only the files that have changed.
#[derive(Default)]
pub(super) struct Reader {
    known: AHashMap<PathBuf, (Stamp, Arc<[Object]>)>,
}

impl Reader {
    pub fn read(&mut self, paths: &[PathBuf]) -> (Vec<Manifest>, Vec<ConfigError>) {
        let mut before = std::mem::take(&mut self.known);
        let (mut manifests, mut errors, mut seen) = (Vec::new(), Vec::new(), AHashSet::new());
        for (path, found) in scan(paths) {
            if !seen.insert(path.clone()) {
                continue;
            }
            let content = match found {
                Found::Folder => continue,
                Found::File(stamp) => match before.remove(&path) {
                    Some(known) if known.0 == stamp => Ok(known),
                    _ => read_file(&path).map(|objects| (stamp, objects)),
                },
                Found::Unreadable(errno) => Err(text::unreadable(errno.into()).in_file(&path)),
            };
            let objects = content.as_ref().ok().map(|(_, objects)| objects.clone());
            match content {
                Ok(content) => drop(self.known.insert(path.clone(), content)),
                Err(error) => errors.push(error),
            }
            manifests.push(Manifest { path, objects });
        }
        (manifests, errors)
    }
}

fn read_file(path: &Path) -> Result<Arc<[Object]>, ConfigError> {
    let text = text::read(path, MAX_FILE_MEBIBYTES).map_err(|fault| fault.in_file(path))?;
    parse(&text, path).map(Arc::from)
}

/// Splits JSON objects that follow each other with no `---`, as `jq` writes them. Gives each part's offset.
fn json_stream(text: &str) -> Vec<(usize, &str)> {
    let json = text.trim_start_matches('\u{feff}');
    let parts = json.trim_start().starts_with('{').then(|| {
        let values = serde_json::Deserializer::from_str(json).into_iter::<&RawValue>();
        let placed = |raw: &'_ RawValue| raw.get().as_ptr().addr() - text.as_ptr().addr();
        values.map(|raw| raw.ok().map(|raw| (placed(raw), raw.get()))).collect()
    });
    parts.flatten().unwrap_or_else(|| vec![(0, text)])
}

/// `implied` is the kind of a typed list, whose items name none.
fn collect(node: &Node, implied: Option<&str>, objects: &mut Vec<Object>) -> Result<(), Fault> {
    match &node.value {
        Value::Map(_) => {}
        Value::Null => return Ok(()),
        Value::List(items) => return items.iter().try_for_each(|item| collect(item, implied, objects)),
        Value::Scalar(text) => {
            let message = format!("{} is not a Kubernetes object; write one with `kind` and `metadata`", quoted(text));
            return Err(Fault::at(node.line, message));
        }
    }
    let Some(kind) = node.get("kind").and_then(Node::text).map(str::trim).or(implied) else {
        // A values file may share the folder. An object that was cut short must not pass for one.
        let keys = ["apiVersion", "metadata", "spec", "items", "endpoints", "addressType"];
        return match node.entries().iter().any(|entry| keys.iter().any(|key| key.eq_ignore_ascii_case(&entry.key))) {
            true => Err(Fault::at(node.line, "the object has no `kind`; add one, such as `kind: Service`")),
            false => Ok(()),
        };
    };
    let kind_line = node.get("kind").map_or(node.line, |kind| kind.line);
    if kind.is_empty() || !kind.bytes().all(|c| c.is_ascii_alphanumeric()) {
        return Err(Fault::at(kind_line, format!("`kind` is {}; write one word, such as `Service`", quoted(kind))));
    }
    if let (true, Some(items)) = (kind.to_ascii_lowercase().ends_with("list"), node.get("items")) {
        let item_kind = &kind[..kind.len() - "list".len()];
        return collect(items, Some(item_kind).filter(|kind| !kind.is_empty()), objects);
    }
    // Knative's Service and Longhorn's Node are other kinds under the same names.
    let group = node.get("apiVersion").and_then(Node::text).and_then(|version| version.split_once('/'));
    if group.is_some_and(|(group, _)| !matches!(group.trim(), "core" | "discovery.k8s.io" | "networking.k8s.io")) {
        return Ok(());
    }
    let Some(kind) = Kind::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(kind)) else {
        // Not Node: too many real words are a letter away from it.
        return likely_meant(kind, [Kind::Service, Kind::Slice].map(Kind::name)).map_or(Ok(()), |meant| {
            Err(Fault::at(kind_line, format!("unknown kind {}; did you mean `{meant}`?", quoted(kind))))
        });
    };
    check_placement(node)?;
    let object = Document::deserialize(Tree { key: kind.name(), node })?.object(kind);
    objects.push(object.ok_or_else(|| Fault::at(node.line, format!("the {kind} has no name; add `metadata.name`")))?);
    Ok(())
}

/// A restriction at the wrong indentation would be skipped as an unknown field, and leave the Service open.
fn check_placement(object: &Node) -> Result<(), Fault> {
    for (key, home) in [("loadBalancerSourceRanges", "spec"), ("annotations", "metadata")] {
        let others = object.entries().iter().filter(|entry| entry.key != home).map(|entry| &entry.value);
        let mut entries = others.chain([object]).flat_map(Node::entries);
        if let Some(entry) = entries.find(|entry| entry.key == key) {
            return Err(Fault::at(entry.line, format!("`{key}` is misplaced; indent it under `{home}`")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
