//! Each library's `lib.rs` lists its modules in a table, and no module's code uses one from a later row.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// A module's source, without its tests.
fn code(path: &Path) -> String {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests" || name == "fixtures") => String::new(),
        Ok(folder) => folder.map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned(),
    }
}

fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|name| !name.is_empty())
}

#[test]
fn no_module_uses_a_later_one() {
    for library in ["dataplane", "runtime", "control", "tools"] {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(library).join("src");
        let map = fs::read_to_string(source.join("lib.rs")).unwrap();
        let rows = map.lines().filter_map(|line| line.strip_prefix("//! | `")?.split('|').next());
        let mut places: BTreeMap<_, _> = rows.flat_map(names).zip(0..).collect();
        for statement in map.split("pub use ").skip(1) {
            let mut path = names(statement.split(';').next().unwrap());
            let place = places[path.next().unwrap()];
            path.for_each(|item| _ = places.entry(item).or_insert(place));
        }
        for path in fs::read_dir(&source).unwrap().map(|entry| entry.unwrap().path()) {
            let module = path.file_stem().unwrap().to_str().unwrap();
            if ["lib", "testing"].contains(&module) {
                continue;
            }
            let own = places.get(module).unwrap_or_else(|| panic!("{library}'s lib.rs does not list `{module}`"));
            for rest in code(&path).split("crate::").skip(1) {
                let count = if rest.starts_with('{') { usize::MAX } else { 1 };
                for used in names(rest.split(';').next().unwrap()).take(count) {
                    assert!(places.get(used).is_none_or(|place| place <= own), "{library}: `{module}` uses `{used}`");
                }
            }
        }
    }
}
