//! Manifests that change under a running gateway.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;

use causeway_control::cluster::FileWatcher;
use causeway_lab::{DEADLINE, SILENCE};
use tokio::time::timeout;

use crate::gateway::{Gateway, Runtime, config};

fn service(name: char) -> String {
    let host = name as u8;
    format!("kind: Service\nmetadata: {{name: {name}}}\nspec: {{clusterIP: 10.43.0.{host}, ports: [{{port: 80}}]}}\n")
}

fn manifests(path: &Path) -> String {
    format!("manifests: [{path:?}]")
}

/// As the kubelet does it.
fn publish(volume: &Path, version: &str, content: &str) {
    fs::create_dir(volume.join(version)).unwrap();
    fs::write(volume.join(version).join("m.yaml"), content).unwrap();
    symlink(version, volume.join("..data_tmp")).unwrap();
    fs::rename(volume.join("..data_tmp"), volume.join("..data")).unwrap();
    if !volume.join("m.yaml").exists() {
        symlink("..data/m.yaml", volume.join("m.yaml")).unwrap();
    }
}

#[test]
fn files_are_followed_and_a_broken_one_keeps_its_last_good_content() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join("services").join(name);
    let mut gateway = Gateway::start(Runtime::start(), &manifests(&at("")));
    gateway.until("the missing folder is reported", |g| g.sources.status().broken_files.len() == 1);

    fs::create_dir_all(at("deeper")).unwrap();
    fs::write(at("one.yaml"), service('a')).unwrap();
    gateway.until_serving("a");

    fs::write(at("one.yaml"), service('b').replace("80", "eighty")).unwrap();
    fs::write(at("deeper/two.yml"), service('c')).unwrap();
    gateway.until_serving("a c");
    let broken = gateway.sources.status().broken_files;
    assert_eq!(broken.iter().map(|error| (&error.path, error.line)).collect::<Vec<_>>(), [(&at("one.yaml"), Some(3))]);

    fs::write(at(".one.tmp"), service('b')).unwrap();
    fs::rename(at(".one.tmp"), at("one.yaml")).unwrap();
    fs::remove_file(at("deeper/two.yml")).unwrap();
    gateway.until_serving("b");
    assert_eq!(gateway.sources.status().broken_files, []);

    fs::write(folder.path().join("other.txt"), service('d')).unwrap();
    gateway.sources.reconfigure(&config(&manifests(&folder.path().join("other.txt"))));
    gateway.until_serving("d");
}

#[test]
fn a_config_maps_symlink_swap_is_followed() {
    for listed in ["", "m.yaml"] {
        let volume = tempfile::tempdir().unwrap();
        publish(volume.path(), "..1", &service('a'));
        let mut gateway = Gateway::start(Runtime::start(), &manifests(&volume.path().join(listed)));
        gateway.until_serving("a");
        publish(volume.path(), "..2", &service('b'));
        gateway.until_serving("b");
    }
}

#[tokio::test]
async fn a_file_counts_as_changed_only_once_its_writer_has_finished() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c.yaml");
    fs::write(&path, "old").unwrap();
    let mut watcher = FileWatcher::new(vec![path.clone()]);

    fs::write(folder.path().join("neighbour.yaml"), "").unwrap();
    assert!(timeout(SILENCE, watcher.changed()).await.is_err(), "a neighbour is no change");

    let mut writer = File::create(&path).unwrap();
    timeout(DEADLINE, watcher.changed()).await.unwrap();
    assert!(watcher.is_unfinished(), "the file is empty only for now");
    writer.write_all(b"new").unwrap();
    assert!(timeout(SILENCE, watcher.changed()).await.is_err(), "more may come");
    drop(writer);
    timeout(DEADLINE, watcher.changed()).await.unwrap();
    assert!(!watcher.is_unfinished());
}
