//! Every table's routes. A prefix has a list of them, and equal lists are kept once.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;
use causeway_dataplane::PrefixTable;
use causeway_dataplane::spec::WaySpec;
use ipnet::IpNet;

use crate::kernel::routes::Entry;

/// The routes of one prefix, in the order that the kernel tries them.
#[derive(Default)]
pub(super) struct List {
    pub entries: Arc<[Entry]>,
    /// How many prefixes have it. With none, its place is free.
    pub users: usize,
}

#[derive(Default)]
pub(super) struct Store {
    /// By their ids. Each gives its prefixes a place in `lists` and `ways`.
    pub tables: BTreeMap<u32, PrefixTable>,
    pub lists: Vec<List>,
    pub ways: Vec<Arc<WaySpec>>,
    places: AHashMap<Arc<[Entry]>, u32>,
    free: Vec<u32>,
}

impl Store {
    pub fn place(&self, table: u32, prefix: IpNet) -> Option<usize> {
        self.tables.get(&table)?.get(prefix).map(|place| place as usize)
    }

    /// Gives a prefix these routes, and returns its old and its new way. `resolve` is asked only about a new list.
    pub fn set(
        &mut self,
        table: u32,
        prefix: IpNet,
        entries: &[Entry],
        resolve: impl FnOnce(&[Entry]) -> WaySpec,
    ) -> [Option<Arc<WaySpec>>; 2] {
        let new = (!entries.is_empty()).then(|| self.hold(entries, resolve));
        let old = self.tables.entry(table).or_default().set(prefix, new);
        let ways = [old, new].map(|place| Some(self.ways[place? as usize].clone()));
        old.into_iter().for_each(|place| self.release(place));
        ways
    }

    fn hold(&mut self, entries: &[Entry], resolve: impl FnOnce(&[Entry]) -> WaySpec) -> u32 {
        let place = self.places.get(entries).copied().unwrap_or_else(|| {
            let place = self.free.pop().unwrap_or(self.lists.len() as u32);
            let (at, count) = (place as usize, self.lists.len().max(place as usize + 1));
            self.lists.resize_with(count, List::default);
            self.ways.resize_with(count, Arc::default);
            (self.lists[at].entries, self.ways[at]) = (entries.into(), resolve(entries).into());
            self.places.insert(self.lists[at].entries.clone(), place);
            place
        });
        self.lists[place as usize].users += 1;
        place
    }

    fn release(&mut self, place: u32) {
        let list = &mut self.lists[place as usize];
        list.users -= 1;
        if list.users == 0 {
            self.places.remove(&std::mem::take(&mut list.entries));
            self.ways[place as usize] = Arc::default();
            self.free.push(place);
        }
    }

    /// The tables and prefixes whose list is `chosen`, by its place. It reads all tables, unless none is.
    pub fn users_of(&self, chosen: &[bool]) -> Vec<(u32, IpNet)> {
        let mut users = Vec::new();
        for (&id, table) in self.tables.iter().filter(|_| chosen.contains(&true)) {
            table.for_each(|prefix, place| users.extend(chosen[place as usize].then_some((id, prefix))));
        }
        users
    }

    pub fn prefixes(&self) -> usize {
        self.lists.iter().map(|list| list.users).sum()
    }
}
