//! `dpctl explain --config`.

use serde_json::{Value, json};

use crate::packets::tcp;
use crate::run::{self, CONFIG, Folder};
use crate::{CLIENT, WEB};

fn explain(folder: &Folder, question: &str) -> Value {
    run::json(folder.dpctl(&format!("explain {CONFIG} {question} -o json")).output().unwrap())
}

#[test]
fn explain_names_the_backend_and_source_that_replay_uses() {
    let folder = Folder::new();
    let forwarded = &folder.replay(&[tcp(CLIENT, WEB, "S", b"")], CONFIG).seen()[0];
    for to in [WEB, "shop/web", "shop/web:80", "shop/web:http"] {
        let told = explain(&folder, &format!("--from {CLIENT} --to {to}"));
        assert_eq!(
            [&told["verdict"], &told["source"], &told["backend"]],
            ["forwarded", &forwarded.from, &forwarded.to]
        );
    }
}

#[test]
fn each_refusal_has_its_reason_and_a_remedy() {
    let folder = Folder::new();
    for (question, verdict, reason) in [
        ("--from 198.51.100.7 --to shop/admin", "dropped", json!("source-range")),
        ("--from 198.51.100.7 --to kube-system/dns", "dropped", json!("internal-only")),
        ("--from 10.8.0.2 --to kube-system/dns --interface wan", "dropped", json!("spoofed")),
        ("--from 10.8.0.2 --to shop/checkout", "answered", Value::Null),
        ("--from 10.8.0.2 --to kube-system/dns:53", "forwarded", Value::Null),
        ("--from 2001:db8:c::1 --to shop/web", "forwarded", Value::Null),
        ("--from 203.0.113.1 --to 10.43.0.80:80 --interface lo", "forwarded", Value::Null),
        ("--from 198.51.100.7 --to 203.0.113.1:22", "passed", Value::Null),
    ] {
        let told = explain(&folder, question);
        assert_eq!((&told["verdict"], &told["reason"]), (&json!(verdict), &reason), "{question}");
        assert_eq!(told["remedy"].is_null(), verdict == "forwarded", "{question}");
    }
}

#[test]
fn question_that_names_nothing_says_what_there_is() {
    let folder = Folder::new();
    for (question, cause) in [
        ("--from 10.8.0.2 --to shop/wbe:80", "no Service shop/wbe"),
        ("--from 10.8.0.2 --to shop/web:81", "ports of shop/web: 80/tcp http\n"),
        ("--from 10.8.0.2 --to shop/web:80 --protocol udp", "80/tcp http"),
        ("--from fd00:42::9 --to shop/admin", "no frontend in the family"),
        ("--from 10.8.0.2 --to shop/web --interface tum0", "there are lo, pods, tun0, wan"),
    ] {
        let output = folder.dpctl(&format!("explain {CONFIG} {question}")).output().unwrap();
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
}
