//! Temporary folders that are removed however the process ends.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use nix::sys::statvfs::statvfs;
use tempfile::TempDir;

/// The parent of all scratch folders, and the shell that removes it once our end of its standard input closes.
static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("causeway-lab-").tempdir_in(base()).expect("a temporary folder").keep();
    // The second try is for files written by processes that were still dying during the first.
    let janitor = Command::new("sh")
        .args(["-c", r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#])
        .arg(&root)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0) // out of Ctrl-C's reach
        .spawn()
        .expect("sh starts");
    (root, janitor)
});

/// Memory, if there is room: etcd syncs every write, and dpd maps its state.
fn base() -> PathBuf {
    let roomy = statvfs("/dev/shm").is_ok_and(|fs| fs.blocks_available() * fs.fragment_size() > 2 << 30);
    if roomy { "/dev/shm".into() } else { std::env::temp_dir() }
}

/// A new folder that goes on drop, or when the process ends, even by `kill -9`.
pub fn scratch_dir(name: &str) -> TempDir {
    tempfile::Builder::new().prefix(&format!("{name}-")).tempdir_in(&ROOT.0).expect("a scratch folder")
}
