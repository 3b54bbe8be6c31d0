//! Names the build by the source of the control socket's messages, since builds may share a version number.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::{fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for folder in ["src/api", "../dataplane/src/spec"] {
        println!("cargo::rerun-if-changed={folder}");
        let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        for path in paths.iter().filter(|path| path.extension() == Some("rs".as_ref())) {
            fs::read(path)?.hash(&mut hasher);
        }
    }
    println!("cargo::rustc-env=CAUSEWAY_API_HASH={:08x}", hasher.finish() as u32);
    Ok(())
}
