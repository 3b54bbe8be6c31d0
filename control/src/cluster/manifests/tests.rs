//! Manifests in the forms that people have.

use std::fs;
use std::os::unix::fs::symlink;

use causeway_dataplane::spec::Protocol;

use super::*;
use crate::cluster::{Port, Service, ServiceType};

const WEB: &str =
    "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {clusterIP: 10.43.0.9, ports: [{port: 80}]}\n";
const WEB_JSON: &str =
    r#"{"kind": "Service", "metadata": {"name": "web"}, "spec": {"clusterIP": "10.43.0.9", "ports": [{"port": 80}]}}"#;

fn read(text: &str) -> Result<Vec<Object>, String> {
    parse(text, Path::new("m.yaml")).map_err(|error| error.to_string())
}

fn service(spec: &str) -> Arc<Service> {
    match &read(&format!("{{kind: Service, metadata: {{name: s}}, spec: {{{spec}}}}}")).unwrap()[..] {
        [Object::Service(service)] => service.clone(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn omitted_defaults_are_filled_in() {
    let web = service("clusterIP: 10.43.0.9, sessionAffinity: ClientIP, ports: [{port: 80, targetPort: http}]");
    assert_eq!(web.name.to_string(), "default/s");
    assert_eq!(web.ports, [Port { name: String::new(), port: 80, protocol: Protocol::Tcp, node_port: None }]);
    assert_eq!((web.service_type, web.affinity, web.external_local), (ServiceType::ClusterIp, Some(10_800), false));
    assert_eq!(web.problems, [""; 0]);
}

#[test]
fn every_packaging_gives_the_same_object() {
    let indented = WEB.replace('\n', "\n  ");
    let others = "kind: Deployment\nmetadata: {name: d}\nspec: {ports: 7}\n---\n\
                  {apiVersion: serving.knative.dev/v1, kind: Service, metadata: {name: k}}\n---\nreplicas: 3\n---\n";
    let emoji = WEB_JSON.replace(r#""web""#, r#""web", "annotations": {"note": "\ud83d\ude00 \/"}"#);
    for text in [
        format!("\u{feff}{}", WEB.replace('\n', "\r\n")),
        format!("---\n# Source: chart\n---\n{WEB}---\n"),
        format!("{others}{WEB}"),
        format!("apiVersion: v1\nitems:\n- {indented}\nkind: List\nmetadata: {{resourceVersion: ''}}\n"),
        WEB.replace("{name: web}", "{name: web, creationTimestamp: null, labels: null}") + "status: {loadBalancer: {}}",
        WEB.replace("80", "'80'"),
        WEB_JSON.to_owned(),
        WEB_JSON.replace("80", "80.0"),
        format!(r#"{{"kind": "LIST", "items": [{WEB_JSON}]}}"#),
        emoji,
        format!("[{WEB_JSON}]"),
        format!("{{\"kind\": \"Pod\"}}\n{WEB_JSON}\n"),
        format!(r#"{{"kind": "ServiceList", "items": [{}]}}"#, WEB_JSON.replace(r#""kind": "Service", "#, "")),
    ] {
        assert_eq!(read(&text), read(WEB), "{text}");
    }
    assert_eq!(read(WEB).unwrap().len(), 1);
}

#[test]
fn a_broken_file_is_named_with_its_line() {
    for (text, start) in [
        (format!("{WEB}---\n{}", WEB.replace("80", "http")), "m.yaml:9: `port` is \"http\"; write a whole number"),
        (WEB.replace("[{port: 80}]", "80"), "m.yaml:4: `ports` is \"80\"; write a list"),
        (WEB.replace("web}", "web, annotations: {causeway/zones: [a]}}"), "m.yaml:3: `causeway/zones` is a list"),
        (
            WEB.replace("web}", "web, annotation: {}}"),
            "m.yaml:3: unknown key \"annotation\"; did you mean `annotations`?",
        ),
        (
            WEB.replace("ports", "loadBalancerSourceRange: [], ports"),
            "m.yaml:4: unknown key \"loadBalancerSourceRange\"",
        ),
        (
            format!("{WEB}loadBalancerSourceRanges: []"),
            "m.yaml:5: `loadBalancerSourceRanges` is misplaced; indent it under `spec`",
        ),
        (format!("{WEB}annotations: {{}}"), "m.yaml:5: `annotations` is misplaced; indent it under `metadata`"),
        (WEB.replace("{name: web}", "{}"), "m.yaml:1: the Service has no name"),
        (WEB.replace("kind: Service\n", ""), "m.yaml:1: the object has no `kind`"),
        (WEB.replace("kind: Service", "kind: Servce"), "m.yaml:2: unknown kind \"Servce\"; did you mean `Service`?"),
        (WEB.replace("kind: Service", "kind: List."), "m.yaml:2: `kind` is \"List.\"; write one word"),
        (format!("{WEB}{WEB}"), "m.yaml:5: the key \"apiVersion\" is already given on line 1"),
        (WEB.replace("}]}", "}"), "m.yaml:4: not valid YAML"),
        (format!("{WEB_JSON}\n\n{}", WEB_JSON.replace("80", "true")), "m.yaml:3: `port` is \"true\""),
        ("error: You must be logged in to the server".replace(':', ""), "m.yaml:1: \"error You must"),
    ] {
        let error = read(&text).expect_err(&text);
        assert!(error.starts_with(start), "{text}\ngave {error}");
    }
}

#[test]
fn a_senseless_value_costs_only_itself() {
    for (more, ports, problem) in [
        ("ports: [{port: 80}, {port: 70000}]", 1, "port 70000 is not within 1-65535"),
        ("ports: [{port: 80}, {port: 81, protocol: HTTP}]", 1, "port 81 has protocol \"HTTP\""),
        ("ports: [{port: 80}, {port: 80}, {port: 80, protocol: UDP}]", 2, "port 80/tcp is listed twice"),
        ("ports: [{port: 80, nodePort: 9}, {port: 81, nodePort: 9}]", 2, "node port 9 is listed twice"),
        ("ports: [{port: 80}], externalIPs: [0.0.0.0]", 1, "external IP \"0.0.0.0\" is not a unicast address"),
        ("ports: [{port: 80}], externalTrafficPolicy: Near", 1, "`externalTrafficPolicy` is \"Near\""),
        ("ports: [{port: 80}], clusterIPs: [10.43.0.9, 10.43.0.8]", 1, "it has two ClusterIPs of one family"),
        (
            "ports: [{port: 80}], sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 99999}}",
            1,
            "the affinity timeout 99999",
        ),
        ("ports: []", 0, "it has no ports"),
    ] {
        let service = service(&format!("clusterIP: 10.43.0.9, {more}"));
        assert_eq!((service.ports.len(), service.cluster_ips.len(), service.problems.len()), (ports, 1, 1), "{more}");
        assert!(service.problems[0].starts_with(problem), "{:?}", service.problems);
    }
}

#[test]
fn what_cannot_be_seen_is_pointed_out() {
    assert!(read(&WEB.replace("apiVersion: ", "apiVersion:\u{a0}")).unwrap_err().contains("no-break space"));
    let [Object::Service(service)] = &read(&WEB_JSON.replace("web", "web\\u0000")).unwrap()[..] else { panic!() };
    assert!(service.problems[0].starts_with("\"web\\0\" is not a Kubernetes name"));
}

#[test]
fn a_folder_gives_its_manifests_in_order_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("c")).unwrap();
    for name in ["b.YML", "a.json", "c/d.yaml"] {
        fs::write(at(name), WEB).unwrap();
    }
    for name in ["README.md", ".a.yaml", "a.yaml~", "a.yaml.bak"] {
        fs::write(at(name), "{{{").unwrap();
    }
    symlink(folder.path(), at("c/loop")).unwrap();
    symlink("nowhere", at("gone.yaml")).unwrap();

    let Ok(Update::Manifests(found)) = load(&[folder.path().into(), at("a.json")]) else { panic!() };
    assert_eq!(found.into_iter().map(|file| file.path).collect::<Vec<_>>(), ["a.json", "b.YML", "c/d.yaml"].map(at));
    assert_eq!(load(&[at("a.yaml.bak")]).unwrap_err().path, at("a.yaml.bak"));
    assert!(load(&[at("absent")]).unwrap_err().message.starts_with("cannot be read"));
}

#[test]
fn an_oversized_file_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(4 << 30).unwrap();
    assert!(load(&[file.path().into()]).unwrap_err().message.contains("the limit of 64 MiB"));
}
