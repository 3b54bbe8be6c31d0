//! Reads Kubernetes objects from files and folders.

mod placement;
mod unused;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::file_watch::{Found, Listing, Stamp, UNFINISHED, scan};
use super::wire::{Document, Endpoints};
use super::{Kind, Manifest, Object, Update};
use crate::config::error::{Fault, likely_meant, quoted};
use crate::config::field::Field;
use crate::config::yaml::{Documents, Node, Value};
use crate::config::{ApiAccess, Config, ConfigError, text};
use unused::Remark;

const ENDPOINTS: &str = "Endpoints";
const MAX_FILE_MEBIBYTES: u64 = 64;
/// Enough to act on. A folder with thousands of like objects must not flood the log.
const MAX_WARNINGS: usize = 100;

/// Reads every manifest once. A broken one is an error.
pub fn load(paths: &[PathBuf]) -> Result<Update, ConfigError> {
    Reader::default().read(scan(paths)).whole().map(|(update, _)| update)
}

/// Like [`load`], and also gives the warnings about what has no effect.
pub fn review(config: &Config) -> Result<(Update, Vec<ConfigError>), ConfigError> {
    Reader::new(&config.api).read(scan(&config.manifests)).whole()
}

/// Fails if a listed path leads nowhere. That is a fault of the config, which a broken manifest is not.
pub fn check_paths(paths: &[PathBuf]) -> Result<(), ConfigError> {
    paths.iter().try_for_each(|path| path.metadata().map(drop).map_err(|error| text::unreadable(error).in_file(path)))
}

/// The files that [`load`] reads.
pub fn files(paths: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    scan(paths).into_iter().filter_map(|(path, found)| matches!(found, Found::File(_)).then_some(path))
}

/// Reads `text` as if it stood in the file `path`.
pub fn parse(text: &str, path: &Path) -> Result<Vec<Object>, ConfigError> {
    parse_content(text, path).map(|content| content.objects)
}

#[derive(Default)]
struct Content {
    objects: Vec<Object>,
    remarks: Vec<Remark>,
}

fn parse_content(text: &str, path: &Path) -> Result<Content, ConfigError> {
    let (mut content, mut lines_before, mut counted) = (Content::default(), 0, 0);
    for (start, part) in json_stream(text) {
        lines_before += text::line_after(&text[counted..start]) - 1;
        counted = start;
        let known = content.remarks.len();
        let read = Documents::new(part).try_for_each(|document| content.collect(&document?, None));
        read.map_err(|mut fault| {
            fault.line = fault.line.map(|line| line + lines_before);
            fault.seen_in(text).in_file(path)
        })?;
        content.remarks[known..].iter_mut().for_each(|remark| remark.line += lines_before);
    }
    Ok(content)
}

/// Reads manifests again and again, parsing only the files that have changed.
#[derive(Default)]
pub(super) struct Reader {
    known: AHashMap<PathBuf, File>,
    /// An API server may have the Service of a manifest's slice, or the slices of its Service.
    has_api: bool,
}

struct File {
    stamp: Stamp,
    objects: Arc<[Object]>,
    remarks: Vec<Remark>,
}

/// What one pass over the manifests found.
pub(super) struct Reading {
    pub manifests: Vec<Manifest>,
    pub broken: Vec<ConfigError>,
    /// What has no effect, in files that are used.
    pub warnings: Vec<ConfigError>,
}

impl Reading {
    fn whole(self) -> Result<(Update, Vec<ConfigError>), ConfigError> {
        self.broken.into_iter().next().map_or(Ok((Update::Manifests(self.manifests), self.warnings)), Err)
    }
}

impl Reader {
    pub fn new(api: &ApiAccess) -> Self {
        Self { known: AHashMap::new(), has_api: *api != ApiAccess::None }
    }

    pub fn read(&mut self, listing: Listing) -> Reading {
        let mut before = std::mem::take(&mut self.known);
        let (mut manifests, mut broken, mut seen) = (Vec::new(), Vec::new(), AHashSet::new());
        for (path, found) in listing {
            if !seen.insert(path.clone()) {
                continue;
            }
            let file = match found {
                Found::Folder => continue,
                Found::File(stamp) => match before.remove(&path) {
                    Some(known) if known.stamp == stamp => Ok(known),
                    _ => read_file(&path, stamp),
                },
                Found::Unfinished => Err(Fault::anywhere(UNFINISHED).in_file(&path)),
                Found::Unreadable(errno) => Err(text::unreadable(errno.into()).in_file(&path)),
            };
            let objects = file.as_ref().ok().map(|file| file.objects.clone());
            match file {
                Ok(file) => drop(self.known.insert(path.clone(), file)),
                Err(error) => broken.push(error),
            }
            manifests.push(Manifest { path, objects });
        }
        Reading { warnings: self.warnings(&manifests, broken.is_empty()), manifests, broken }
    }

    fn warnings(&self, manifests: &[Manifest], all_are_read: bool) -> Vec<ConfigError> {
        let supplied = (all_are_read && !self.has_api).then(|| unused::supplied(manifests));
        let is_lacking = |wanted| supplied.as_ref().is_some_and(|supplied| !supplied.contains(wanted));
        let files = manifests.iter().filter_map(|manifest| self.known.get_key_value(&manifest.path));
        let remarks = files.flat_map(|(path, file)| file.remarks.iter().map(move |remark| (path, remark)));
        let holding = remarks.filter(|(_, remark)| remark.unless.as_ref().is_none_or(is_lacking));
        holding.take(MAX_WARNINGS).map(|(path, remark)| Fault::at(remark.line, &remark.message).in_file(path)).collect()
    }
}

fn read_file(path: &Path, stamp: Stamp) -> Result<File, ConfigError> {
    let text = text::read(path, MAX_FILE_MEBIBYTES).map_err(|fault| fault.in_file(path))?;
    if stamp.is_outdated(path) {
        return Err(Fault::anywhere("it changed while it was being read; it is read once it rests").in_file(path));
    }
    // This is what a generator leaves when it fails.
    if text.trim().is_empty() {
        return Err(Fault::anywhere("the file is empty; to remove its objects, delete it or leave a comment in it")
            .in_file(path));
    }
    let Content { objects, remarks } = parse_content(&text, path)?;
    Ok(File { stamp, objects: objects.into(), remarks })
}

/// Splits JSON objects that follow each other with no `---`, as `jq` writes them. Gives each part's offset.
fn json_stream(text: &str) -> Vec<(usize, &str)> {
    let parts = text.trim_start().starts_with('{').then(|| {
        let values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        let placed = |raw: &'_ RawValue| raw.get().as_ptr().addr() - text.as_ptr().addr();
        values.map(|raw| raw.ok().map(|raw| (placed(raw), raw.get()))).collect()
    });
    parts.flatten().unwrap_or_else(|| vec![(0, text)])
}

impl Content {
    /// `implied` is the kind of a typed list, whose items name none.
    fn collect(&mut self, node: &Node, implied: Option<&str>) -> Result<(), Fault> {
        match &node.value {
            Value::Map(_) => {}
            Value::Null => return Ok(()),
            Value::List(items) => return items.iter().try_for_each(|item| self.collect(item, implied)),
            Value::Scalar(text) => {
                let message =
                    format!("{} is not a Kubernetes object; write one with `kind` and `metadata`", quoted(text));
                return Err(Fault::at(node.line, message));
            }
        }
        let Some(kind) = node.get("kind").and_then(Node::text).map(str::trim).or(implied) else {
            // A values file may share the folder. An object that was cut short must not pass for one.
            let keys = ["apiVersion", "metadata", "spec", "items", "endpoints", "addressType", "subsets"];
            return match node.entries().iter().any(|entry| keys.iter().any(|key| key.eq_ignore_ascii_case(entry.key())))
            {
                true => Err(Fault::at(node.line, "the object has no `kind`; add one, such as `kind: Service`")),
                false if self.objects.is_empty() => Ok(()),
                false => placement::check_top(node),
            };
        };
        let kind_line = node.get("kind").map_or(node.line, |kind| kind.line);
        if kind.is_empty() || !kind.bytes().all(|c| c.is_ascii_alphanumeric()) {
            return Err(Fault::at(kind_line, format!("`kind` is {}; write one word, such as `Service`", quoted(kind))));
        }
        if let (true, Some(items)) = (kind.to_ascii_lowercase().ends_with("list"), node.get("items")) {
            placement::check_top(node)?;
            let item_kind = &kind[..kind.len() - "list".len()];
            return self.collect(items, Some(item_kind).filter(|kind| !kind.is_empty()));
        }
        let known = Kind::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(kind));
        let is_read = known.is_some() || kind.eq_ignore_ascii_case(ENDPOINTS);
        let version = node.get("apiVersion").and_then(Node::text).unwrap_or_default();
        match version.split_once('/').map(|(group, _)| group.trim()) {
            None | Some("core" | "discovery.k8s.io" | "networking.k8s.io") => {}
            Some(group) => {
                // Knative's Service and Longhorn's Node are other kinds under the same names. Such groups have a dot.
                if is_read && (!group.contains('.') || matches!(known, Some(Kind::Slice | Kind::ServiceCidr))) {
                    let message = format!("the {kind} is ignored, as its `apiVersion` {} is wrong", quoted(version));
                    self.remark(Fault::at(node.line, message));
                }
                return Ok(());
            }
        }
        if is_read {
            return self.add(node, known);
        }
        // Not Node: too many real words are a letter away from it.
        likely_meant(kind, [Kind::Service.name(), Kind::Slice.name(), ENDPOINTS]).map_or(Ok(()), |meant| {
            Err(Fault::at(kind_line, format!("unknown kind {}; did you mean `{meant}`?", quoted(kind))))
        })
    }

    /// A `kind` of `None` is an Endpoints object.
    fn add(&mut self, node: &Node, kind: Option<Kind>) -> Result<(), Fault> {
        let mut ignored = Vec::new();
        placement::check(node, kind, &mut ignored)?;
        ignored.into_iter().for_each(|fault| self.remark(fault));
        let kind_name = kind.map_or(ENDPOINTS, Kind::name);
        let field = Field::manifest(kind_name, node);
        let objects = match kind {
            Some(kind) => Document::deserialize(field)?.object(kind).map(|object| vec![object]),
            None => Endpoints::deserialize(field)?.slices(),
        };
        let unnamed = || Fault::at(node.line, format!("the {kind_name} has no name; add `metadata.name`"));
        for mut object in objects.ok_or_else(unnamed)? {
            if let Object::Service(service) = &mut object {
                unused::note_requests(Arc::make_mut(service));
            }
            self.remarks.extend(unused::remarks(node, &object));
            self.objects.push(object);
        }
        Ok(())
    }

    fn remark(&mut self, Fault { line, message }: Fault) {
        self.remarks.push(Remark { line: line.unwrap_or(1), message, unless: None });
    }
}

#[cfg(test)]
mod tests;
