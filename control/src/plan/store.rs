//! Which objects count: a source's only once it is fully listed, and a manifest's before the API server's.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use causeway_dataplane::spec::ServiceName;

use super::amendments::{Amendments, Origin};
use super::limits::stand_in;
use crate::cluster::{Kind, Manifest, Object, Update};

pub(super) type Key = (Kind, Arc<ServiceName>);
type Objects = AHashMap<Key, Object>;
pub(super) type File = (PathBuf, Arc<[Object]>);
/// What counted under one key before, and what counts now.
pub(super) type Change = (Option<Object>, Option<Object>);

pub(super) fn key_of(object: &Object) -> Key {
    (object.kind(), object.name().clone())
}

fn keyed(object: Object) -> (Key, Object) {
    (key_of(&object), object)
}

#[derive(Default)]
pub(super) struct Store {
    api: Objects,
    /// What the API server has said, until it has listed every kind.
    staged: Option<Staged>,
    /// The last good content of each manifest, in order.
    files: Vec<File>,
    from_files: Objects,
    /// Keys that the manifests give more than one different object for.
    repeated: AHashSet<Key>,
    awaiting_files: bool,
}

#[derive(Default)]
struct Staged {
    objects: Objects,
    listed: AHashSet<Kind>,
}

impl Store {
    pub fn new(uses_api: bool, uses_files: bool) -> Self {
        Self { staged: uses_api.then(Staged::default), awaiting_files: uses_files, ..Self::default() }
    }

    pub fn is_synced(&self) -> bool {
        self.staged.is_none() && !self.awaiting_files
    }

    pub fn is_from_file(&self, key: &Key) -> bool {
        self.from_files.contains_key(key)
    }

    /// Whether the manifests, and the API server, have yet to be read.
    pub fn unread(&self) -> [bool; 2] {
        [self.awaiting_files, self.staged.is_some()]
    }

    /// Whether the object's source has been read since the start.
    pub fn is_current(&self, key: &Key) -> bool {
        if self.is_from_file(key) { !self.awaiting_files } else { self.staged.is_none() }
    }

    fn counting(&self, key: &Key) -> Option<Object> {
        self.from_files.get(key).or_else(|| self.api.get(key)).cloned()
    }

    /// Says where each of these objects, which are the latest under their names, comes from.
    pub fn amendments<'a>(&self, objects: impl Iterator<Item = (&'a Key, &'a Object)>) -> Amendments {
        let paths = std::cell::LazyCell::new(|| {
            let all = self.files.iter().flat_map(|(path, objects)| objects.iter().map(move |it| (it, path)));
            all.filter(|(it, _)| it.kind() != Kind::Slice)
                .map(|(it, path)| (key_of(it), path))
                .collect::<AHashMap<_, _>>()
        });
        let origin = |key: &Key| match () {
            () if self.is_from_file(key) => Origin::File(paths[key].as_os_str().as_bytes().into()),
            () if self.api.contains_key(key) => Origin::Api,
            () => Origin::Gone,
        };
        Amendments(objects.map(|(key, object)| (object.clone(), origin(key))).collect())
    }

    pub fn is_repeated(&self, key: &Key) -> bool {
        self.repeated.contains(key)
    }

    pub fn contents(&self) -> (Vec<Object>, Vec<File>) {
        (self.api.values().cloned().collect(), self.files.clone())
    }

    /// Fills a new store with what an earlier run knew of the sources that are still in use.
    pub fn restore(&mut self, api: Vec<Object>, files: Vec<File>) -> Vec<Change> {
        let mut changes = Vec::new();
        if self.awaiting_files {
            self.replace_files(files, &mut changes);
        }
        if self.staged.is_some() {
            self.api.reserve(api.len());
            api.into_iter().for_each(|object| self.put(object, &mut changes));
        }
        changes
    }

    pub fn apply(&mut self, update: Update) -> Vec<Change> {
        let mut changes = Vec::new();
        match (update, &mut self.staged) {
            (Update::Manifests(manifests), _) => {
                self.awaiting_files = false;
                let files = self.with_last_good(manifests);
                self.replace_files(files, &mut changes);
            }
            (Update::Put(object, _), Some(staged)) => staged.objects.extend([keyed(object)]),
            (Update::Deleted(kind, name), Some(staged)) => drop(staged.objects.remove(&(kind, name))),
            (Update::Listed(kind, objects), Some(staged)) => {
                staged.objects.retain(|key, _| key.0 != kind);
                staged.objects.extend(objects.into_iter().map(keyed));
                staged.listed.insert(kind);
            }
            (Update::Unavailable(kind), Some(staged)) => {
                if staged.listed.insert(kind) {
                    staged.objects.extend(self.api.values().filter(|known| known.kind() == kind).cloned().map(keyed));
                }
            }
            (Update::Put(object, _), None) => self.put(object, &mut changes),
            (Update::Deleted(kind, name), None) => self.delete(&(kind, name), &mut changes),
            (Update::Listed(kind, objects), None) => {
                self.replace_api(&[kind], objects.into_iter().map(keyed).collect(), &mut changes);
            }
            (Update::Unavailable(_), None) => {}
        }
        if let Some(staged) = self.staged.take_if(|staged| staged.listed.len() == Kind::ALL.len()) {
            self.replace_api(&Kind::ALL, staged.objects, &mut changes);
        }
        changes
    }

    fn put(&mut self, object: Object, changes: &mut Vec<Change>) {
        let key = key_of(&object);
        let object = stand_in(&object, || self.api.get(&key).cloned()).unwrap_or(object);
        if self.api.get(&key) == Some(&object) {
            return;
        }
        let counts = !self.is_from_file(&key);
        let old = self.api.insert(key, object.clone());
        changes.extend(counts.then_some((old, Some(object))));
    }

    fn delete(&mut self, key: &Key, changes: &mut Vec<Change>) {
        if let Some(old) = self.api.remove(key).filter(|_| !self.is_from_file(key)) {
            changes.push((Some(old), None));
        }
    }

    fn replace_api(&mut self, kinds: &[Kind], listed: Objects, changes: &mut Vec<Change>) {
        let gone = self.api.keys().filter(|key| kinds.contains(&key.0) && !listed.contains_key(key));
        for key in gone.cloned().collect::<Vec<_>>() {
            self.delete(&key, changes);
        }
        listed.into_values().for_each(|object| self.put(object, changes));
    }

    fn with_last_good(&self, manifests: Vec<Manifest>) -> Vec<File> {
        let mut files = Vec::new();
        for Manifest { path, objects } in manifests {
            match objects {
                Some(objects) => files.push((path, objects)),
                None => files.extend(self.files.iter().filter(|(known, _)| known.starts_with(&path)).cloned()),
            }
        }
        files
    }

    fn replace_files(&mut self, mut files: Vec<File>, changes: &mut Vec<Change>) {
        for (_, objects) in &mut files {
            for at in 0..objects.len() {
                if let Some(closed) = stand_in(&objects[at], || self.counting(&key_of(&objects[at]))) {
                    Arc::make_mut(objects)[at] = closed;
                }
            }
        }
        let mut before = std::mem::take(&mut self.from_files);
        let repeated_before = std::mem::take(&mut self.repeated);
        self.from_files.reserve(files.iter().map(|(_, objects)| objects.len()).sum());
        for (key, object) in files.iter().flat_map(|(_, objects)| objects.iter().cloned().map(keyed)) {
            if self.from_files.insert(key.clone(), object.clone()).is_some_and(|earlier| earlier != object) {
                self.repeated.insert(key);
            }
        }
        for (key, object) in &self.from_files {
            let old = before.remove(key);
            if old.as_ref() != Some(object) || self.repeated.contains(key) != repeated_before.contains(key) {
                changes.push((old.or_else(|| self.api.get(key).cloned()), Some(object.clone())));
            }
        }
        changes.extend(before.into_iter().map(|(key, old)| (Some(old), self.api.get(&key).cloned())));
        self.files = files;
    }
}
