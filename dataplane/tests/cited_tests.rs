//! Every test that `docs/packets.md` cites exists.

use std::fs;
use std::path::Path;

fn sources(folder: &Path) -> String {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { sources(&path) } else { fs::read_to_string(path).unwrap() }).collect()
}

#[test]
fn every_requirement_cites_tests_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("../docs/packets.md")).unwrap();
    let code: String = sources(&root.join("src")).split_whitespace().collect();
    let table = page.lines().skip_while(|line| !line.starts_with("| Requirement |")).skip(2);
    let rows: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    assert!(!rows.is_empty(), "the table of requirements is gone");
    for row in rows {
        for name in row.rsplit('|').nth(1).unwrap().split(',').map(|name| name.trim().trim_matches('`')) {
            assert!(code.contains(&format!("#[test]fn{name}(")), "there is no test `{name}`");
        }
    }
}
