//! Where captures come from and go to, and what is said when they cannot.

use std::fs;
use std::process::Stdio;

use crate::run::{CONFIG, FIXTURES, Folder, json};

#[test]
fn fixtures_are_what_their_script_makes() {
    let (folder, script) = (Folder::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/make-fixtures"));
    fs::create_dir(folder.path("fresh")).unwrap();
    assert!(folder.command(script, "fresh").status().expect("python3").success());
    let names = fs::read_dir(FIXTURES).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let captures: Vec<_> = names.filter(|name| name.ends_with(".pcap")).collect();
    assert_eq!(captures.len(), fs::read_dir(folder.path("fresh")).unwrap().count());
    for name in captures {
        assert!(fs::read(folder.path(&name)).unwrap() == fs::read(folder.path("fresh").join(&name)).unwrap(), "{name}");
    }
}

#[test]
fn gzipped_pcapng_comes_from_standard_input_and_leaves_by_standard_output() {
    let folder = Folder::new();
    let expected = folder.replay_file("clients.pcap", CONFIG);
    assert!(
        folder.command("tshark", "-r clients.pcap -F pcapng -w converted").output().expect("tshark").status.success()
    );
    let mut gzip = folder.command("gzip", "-c converted").stdout(Stdio::piped()).spawn().unwrap();
    let output = folder
        .dpctl(&format!("replay - {CONFIG} --write - -o json"))
        .stdin(gzip.stdout.take().unwrap())
        .output()
        .unwrap();
    assert!(gzip.wait().unwrap().success() && output.status.success());
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stderr).unwrap()["packets"], 315);
    fs::write(folder.path("piped"), output.stdout).unwrap();
    assert!(folder.read("piped") == expected.left);
}

#[test]
fn name_decides_the_format_even_if_nothing_leaves() {
    let folder = Folder::new();
    fs::write(folder.path("empty.pcap"), &fs::read(folder.path("clients.pcap")).unwrap()[..24]).unwrap();
    for (name, magic) in [("a.pcap", 0xa1b2_c3d4_u32), ("a.pcapng", 0x0a0d_0d0a), ("pcap", 0x0a0d_0d0a)] {
        assert_eq!(
            json(folder.dpctl(&format!("replay empty.pcap --write {name} -o json")).output().unwrap())["packets"],
            0
        );
        assert_eq!(fs::read(folder.path(name)).unwrap()[..4], magic.to_le_bytes());
        assert!(folder.command("tshark", &format!("-r {name}")).output().expect("tshark").status.success());
    }
}

#[test]
fn file_cut_in_mid_packet_gives_its_whole_packets_and_a_warning() {
    let folder = Folder::new();
    let whole = fs::read(folder.path("clients.pcap")).unwrap();
    fs::write(folder.path("cut.pcap"), &whole[..whole.len() - 5]).unwrap();
    let output = folder.dpctl("replay cut.pcap -o json").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("warning: cut.pcap is cut off"), "{output:?}");
    assert_eq!(json(output)["packets"], 314);
}

#[test]
fn each_refusal_is_one_line_with_its_cause_and_destroys_nothing() {
    let folder = Folder::new();
    let capture = fs::read(folder.path("clients.pcap")).unwrap();
    fs::write(folder.path("ppp.pcap"), [&capture[..20], &[9, 0, 0, 0]].concat()).unwrap();
    fs::write(folder.path("huge.pcap"), [&capture[..], &[0xff; 16]].concat()).unwrap();
    fs::write(folder.path("typo.yaml"), "interfacse: []\n").unwrap();
    fs::write(folder.path("lost.yaml"), "{interfaces: [{name: wan, scheme: internal}], manifests: [gone.yaml]}")
        .unwrap();
    fs::write(folder.path("old.pcap"), "kept").unwrap();
    fs::create_dir_all(folder.path("deep/er")).unwrap();
    fs::copy(folder.path("services.yaml"), folder.path("deep/er/m.yaml")).unwrap();
    let config = fs::read_to_string(folder.path("causeway.yaml")).unwrap();
    fs::write(folder.path("folder.yaml"), config.replace("[services.yaml]", "[deep]\nkubeconfig: old.pcap")).unwrap();
    fs::hard_link(folder.path("clients.pcap"), folder.path("same.pcap")).unwrap();
    for (arguments, status, cause) in [
        ("gone.pcap -w old.pcap", 1, "cannot read gone.pcap: No such file"),
        (". -w old.pcap", 1, "Is a directory"),
        ("causeway.yaml -w old.pcap", 1, "causeway.yaml: it is not a pcap or pcapng file"),
        ("ppp.pcap -w old.pcap", 1, "link type 9 (PPP) is not supported"),
        ("huge.pcap", 1, "after 315 packets: a packet's captured length is 4294967295, over the limit of 1048576"),
        ("clients.pcap --config typo.yaml -w old.pcap", 1, "interfacse"),
        ("clients.pcap --config lost.yaml -w old.pcap", 1, "gone.yaml"),
        ("clients.pcap -w gone/out.pcap", 1, "cannot write gone/out.pcap"),
        ("snapped.pcap -w /dev/full", 1, "cannot write /dev/full: No space left"),
        ("clients.pcap -w same.pcap", 2, "would destroy the capture"),
        ("clients.pcap --config causeway.yaml -w ./causeway.yaml", 2, "would destroy the config"),
        ("clients.pcap --config causeway.yaml -w services.yaml", 2, "would destroy a manifest"),
        ("clients.pcap --config folder.yaml -w deep/er/m.yaml", 2, "would destroy a manifest"),
        ("clients.pcap --config folder.yaml -w old.pcap", 2, "would destroy the kubeconfig"),
    ] {
        let output = folder.dpctl(&format!("replay {arguments}")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            message.contains(cause) && message.lines().count() == 1 && output.stdout.is_empty(),
            "{arguments}: {message}"
        );
        assert_eq!(output.status.code(), Some(status), "{arguments}");
    }
    assert_eq!(folder.dpctl("replay clients.pcap --loop 0").output().unwrap().status.code(), Some(2));
    assert_eq!(fs::read(folder.path("old.pcap")).unwrap(), b"kept");
    assert!(fs::read(folder.path("clients.pcap")).unwrap() == capture);
}
