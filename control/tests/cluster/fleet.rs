//! Two gateways' elections and pools, against a real API server.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use causeway_control::cluster::{Api, Events};
use causeway_control::config::Config;
use causeway_control::fleet::{Election, Pools};
use causeway_lab::{Access, ApiServer, Family, Netns, Role, Service, eventually, plan, wait_for};
use serde_json::{Value, json};

use crate::gateway::{Runtime, config};
use crate::scripted::Scripted;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";

/// Adds to kube-proxy's role exactly what the manual asks for.
fn grant(api: &ApiServer) {
    let rbac = "rbac.authorization.k8s.io";
    api.create(&json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": "fleet"},
        "rules": [
            {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "create", "patch"]},
            {"apiGroups": [""], "resources": ["services/status"], "verbs": ["patch"]},
        ],
    }));
    api.create(&json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": "fleet"},
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "fleet"},
        "subjects": [{"apiGroup": rbac, "kind": "User", "name": "system:kube-proxy"}],
    }));
}

struct Member {
    api: Api,
    config: Config,
    runtime: Runtime,
    access: Access,
}

impl Member {
    fn new(server: &ApiServer, name: &str, fleet: &str) -> Self {
        let host = Netns::new(name);
        let access = server.access(&host);
        let config = config(&format!(
            "nodeName: {name}\nkubeconfig: {:?}\nfleet: {fleet}",
            access.kubeconfig(Role::NodeProxier)
        ));
        Self { api: Api::new(&config.api).unwrap(), config, runtime: Runtime::start_in(&host), access }
    }

    fn stand(&self, was_leading: bool) -> Election {
        let election = self.runtime.enter(|| Election::spawn(Some(&self.api), &self.config, was_leading));
        election.set_eligible(true);
        election
    }

    fn allocate(&self) -> Pools {
        self.runtime.enter(|| {
            let events = Events::spawn(Some(self.api.clone()), &self.config.node_name);
            Pools::spawn(Some(&self.api), &self.config, &events, BTreeSet::new()).unwrap()
        })
    }
}

fn leads(election: &Election) -> bool {
    *election.leading().borrow()
}

#[test]
fn one_gateway_leads_and_gives_way() {
    let api = ApiServer::start();
    // Far longer than the test, so that only giving way can explain a takeover.
    let [a, b] = ["a", "b"].map(|name| Member::new(&api, name, "{lease: {duration: 1h}}"));
    let first = a.stand(false);
    eventually("the missing right is reported", || first.last_error().is_some_and(|error| error.contains("403")));
    assert!(!leads(&first));
    grant(&api);
    eventually("a leads", || leads(&first) && first.last_error().is_none());
    let second = b.stand(false);
    eventually("b knows of a", || second.holder().as_deref() == Some("a"));
    assert!(!leads(&second));

    first.set_eligible(false);
    assert!(!leads(&first));
    eventually("b takes over from a drained a", || leads(&second));
    first.set_eligible(true);

    drop(second);
    let second = b.stand(false);
    eventually("a restarted b resumes its Lease", || leads(&second));
    assert!(!leads(&first));

    b.runtime.handle.block_on(second.resign());
    eventually("a takes over from a departed b", || leads(&first));
    assert_eq!(api.get(&format!("{LEASES}/causeway-announce"))["spec"]["leaseTransitions"], 2);

    a_holder_that_loses_the_api_server_leads_until_it_learns_of_a_successor(&api);
}

fn a_holder_that_loses_the_api_server_leads_until_it_learns_of_a_successor(api: &ApiServer) {
    let [a, b] = ["a", "b"].map(|name| Member::new(api, name, "{lease: {name: short, duration: 2s}}"));
    let first = a.stand(false);
    eventually("a leads", || leads(&first));
    a.access.cut();
    let second = b.stand(false);
    eventually("b takes over the expired Lease", || leads(&second));
    assert!(leads(&first));

    drop(first);
    let first = a.stand(true);
    eventually("the outage is reported", || first.last_error().is_some());
    assert!(leads(&first));
    a.access.restore();
    eventually("a steps down", || !leads(&first));
}

#[test]
fn with_no_api_server_an_eligible_gateway_leads() {
    let runtime = Runtime::start();
    let election = runtime.enter(|| Election::spawn(None, &config("manifests: []"), false));
    assert!(!leads(&election));
    election.set_eligible(true);
    assert!(leads(&election));
}

fn balancer(n: u16) -> Service {
    Service::new(&format!("s{n}"), plan::cluster_ip(100 + n)).only(Family::V4).spec("type", "LoadBalancer")
}

fn ingress(service: &Value) -> Vec<String> {
    let entries = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
    entries.map(|entry| entry["ip"].as_str().unwrap().to_owned()).collect()
}

#[track_caller]
fn expect_addresses(api: &ApiServer, service: &Service, expected: &[&str]) {
    let path = ApiServer::path(&service.object());
    eventually(&format!("{} has {expected:?}", service.name()), || ingress(&api.get(&path)) == expected);
}

#[test]
fn pools_give_move_and_free_addresses_and_never_give_one_twice() {
    let api = ApiServer::start();
    grant(&api);
    let fleet = "{lease: {duration: 2s}, pools: [
        {name: public, scheme: internet-facing, addresses: [192.0.2.0/24, '2001:db8:2::/64']},
        {name: private, scheme: internal, addresses: [192.168.50.200]}]}";
    let members = ["a", "b"].map(|name| Member::new(&api, name, fleet));
    let mut pools = members.each_ref().map(|member| Some(member.allocate()));

    let dual = Service::new("dual", plan::cluster_ip(10)).spec("type", "LoadBalancer");
    api.create(&dual.object());
    expect_addresses(&api, &dual, &["192.0.2.1", "2001:db8:2::1"]);

    let internal = json!({"metadata": {"annotations": {"causeway/scheme": "internal"}}});
    let (first, second) = (balancer(1), balancer(2));
    for (service, address) in [(&first, "192.168.50.200"), (&second, "")] {
        api.create(&service.object());
        expect_addresses(&api, service, &["192.0.2.2"]);
        api.patch(&ApiServer::path(&service.object()), &internal);
        expect_addresses(&api, service, &address.split_terminator(' ').collect::<Vec<_>>());
    }
    eventually("the empty pool is an Event", || {
        let events = api.get("/api/v1/namespaces/default/events?fieldSelector=reason=PoolEmpty,involvedObject.name=s2");
        events["items"] != json!([])
    });
    api.delete(&[first.object()]);
    expect_addresses(&api, &second, &["192.168.50.200"]);

    // The leader changes, in order and then by a cut, while Services keep coming. A watch sees every write, so an
    // address that was given twice and then repaired would show too.
    let since = api.get("/api/v1/services")["metadata"]["resourceVersion"].as_str().unwrap().to_owned();
    let leader = || {
        let holder =
            || api.get(&format!("{LEASES}/causeway-pools"))["spec"]["holderIdentity"].as_str().map(|h| h == "b");
        usize::from(wait_for("somebody leads", holder))
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for n in 10..70 {
                api.create(&balancer(n).object());
                thread::sleep(Duration::from_millis(10));
            }
        });
        let has_address = |n| {
            let response = api.request("GET", &ApiServer::path(&balancer(n).object()), None);
            !ingress(&response.json()).is_empty()
        };
        eventually("some have addresses", || has_address(15));
        let old = leader();
        members[old].runtime.handle.block_on(pools[old].take().unwrap().stop());
        eventually("more have addresses", || has_address(35));
        pools[old] = Some(members[old].allocate());
        members[1 - old].access.cut();
        eventually("all have addresses", || (10..70).all(has_address));
    });
    let history =
        api.request("GET", &format!("/api/v1/services?watch=true&timeoutSeconds=2&resourceVersion={since}"), None);
    let events = history.body.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let given: Vec<_> = events.flat_map(|event| ingress(&event["object"])).collect();
    assert_eq!((given.len(), given.iter().collect::<BTreeSet<_>>().len()), (60, 60), "{given:?}");
}

#[test]
fn pools_forget_their_own_writes_when_the_cluster_is_restored_from_a_backup() {
    let mut api = ApiServer::start();
    grant(&api);
    let fleet = "{pools: [
        {name: public, scheme: internet-facing, addresses: [192.0.2.0/24]},
        {name: private, scheme: internal, addresses: [192.168.50.200]}]}";
    let member = Member::new(&api, "a", fleet);
    let _pools = member.allocate();
    let (first, second) = (balancer(1), balancer(2));
    api.create(&first.object());
    expect_addresses(&api, &first, &["192.0.2.1"]);
    api.back_up();

    api.patch(
        &ApiServer::path(&first.object()),
        &json!({"metadata": {"annotations": {"causeway/scheme": "internal"}}}),
    );
    expect_addresses(&api, &first, &["192.168.50.200"]);
    api.restore();
    api.create(&second.object());
    expect_addresses(&api, &second, &["192.0.2.2"]);
    expect_addresses(&api, &first, &["192.0.2.1"]);
}

#[test]
fn a_proxys_404_takes_no_lead_away() {
    let (server, runtime) = (Scripted::start("leases"), Runtime::start());
    let config = server.config();
    let election = runtime.enter(|| Election::spawn(Api::new(&config.api).as_ref(), &config, true));
    election.set_eligible(true);
    eventually("the outage is reported", || {
        server.next().refuse(404, "");
        election.last_error().is_some()
    });
    assert!(leads(&election));
}

#[test]
fn a_service_whose_status_cannot_be_written_keeps_no_other_from_its_address() {
    let api = ApiServer::start();
    grant(&api);
    let stuck = balancer(1).edit(|it| it["metadata"]["labels"] = json!({"stuck": "yes"}));
    api.create(&stuck.object());
    api.create(&json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "down"},
        "webhooks": [{
            "name": "down.example.com", "clientConfig": {"url": "https://127.0.0.1:1"}, "sideEffects": "None",
            "admissionReviewVersions": ["v1"], "objectSelector": {"matchLabels": {"stuck": "yes"}},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["services/status"]}],
        }],
    }));
    let status = format!("{}/status?dryRun=All", ApiServer::path(&stuck.object()));
    eventually("the webhook is in force", || {
        api.request("PATCH", &status, Some(("application/merge-patch+json", "{}"))).status == 500
    });
    api.create(&balancer(2).object());
    let member = Member::new(
        &api,
        "a",
        "{lease: {duration: 2s}, pools: [{name: p, scheme: internet-facing, addresses: [192.0.2.0/24]}]}",
    );
    let _pools = member.allocate();
    expect_addresses(&api, &balancer(2), &["192.0.2.2"]);
    eventually("the refusal is an Event", || {
        api.get("/api/v1/namespaces/default/events?fieldSelector=reason=StatusRefused,involvedObject.name=s1")["items"]
            != json!([])
    });
}
