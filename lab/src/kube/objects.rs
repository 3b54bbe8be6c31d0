//! Builders of Services, EndpointSlices and Nodes, for an API server or for manifests.

use serde_json::{Value, json};

use crate::{Dual, Family, plan};

/// A dual-stack Service in the namespace `default`, with one slice for each family.
///
/// Unless told otherwise it is a ClusterIP whose ports "tcp" and "udp" lead from 80 to [`plan::BACKEND_PORT`].
#[derive(Clone, Debug)]
pub struct Service {
    object: Value,
    cluster_ip: Dual,
    families: Vec<Family>,
    endpoints: Vec<Endpoint>,
}

impl Service {
    pub fn new(name: &str, cluster_ip: Dual) -> Self {
        let object = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "namespace": "default"},
            "spec": {"type": "ClusterIP"},
        });
        Self { object, cluster_ip, families: Family::BOTH.into(), endpoints: Vec::new() }.port(80, plan::BACKEND_PORT)
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().expect("a name")
    }

    pub fn cluster_ip(&self) -> Dual {
        self.cluster_ip
    }

    /// Makes it single-stack.
    pub fn only(mut self, family: Family) -> Self {
        self.families = vec![family];
        self
    }

    /// Replaces its ports with "tcp" and "udp" on one number.
    pub fn port(self, port: u16, backend_port: u16) -> Self {
        self.ports(&[("tcp", "TCP", port, backend_port), ("udp", "UDP", port, backend_port)])
    }

    /// Replaces its ports. Each is a name, a protocol, the frontend's port and the backends' port.
    pub fn ports(self, ports: &[(&str, &str, u16, u16)]) -> Self {
        let ports = ports.iter().map(|(name, protocol, port, target)| {
            json!({"name": name, "protocol": protocol, "port": port, "targetPort": target})
        });
        self.spec("ports", ports.collect::<Value>())
    }

    /// Gives each of its present ports this node port, and makes a ClusterIP Service a NodePort one.
    pub fn node_port(mut self, number: u16) -> Self {
        for port in self.object["spec"]["ports"].as_array_mut().expect("a list of ports") {
            port["nodePort"] = json!(number);
        }
        if self.object["spec"]["type"] == "ClusterIP" { self.spec("type", "NodePort") } else { self }
    }

    /// Makes it a LoadBalancer with these ingress IPs. It gets a node port only from [`node_port`](Self::node_port).
    pub fn load_balancer(mut self, ingress: impl IntoIterator<Item = Dual>) -> Self {
        let ingress: Value = ingress.into_iter().flat_map(Dual::both).map(|ip| json!({"ip": ip})).collect();
        self.object["status"] = json!({"loadBalancer": {"ingress": ingress}});
        self.spec("type", "LoadBalancer").spec("allocateLoadBalancerNodePorts", false)
    }

    pub fn external_ips(self, addresses: impl IntoIterator<Item = Dual>) -> Self {
        self.spec("externalIPs", addresses.into_iter().flat_map(Dual::both).map(|ip| json!(ip)).collect::<Value>())
    }

    pub fn source_ranges(self, ranges: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.spec("loadBalancerSourceRanges", ranges.into_iter().map(|range| json!(range.as_ref())).collect::<Value>())
    }

    /// Sets any field of `spec`.
    pub fn spec(self, key: &str, value: impl Into<Value>) -> Self {
        self.edit(|object| object["spec"][key] = value.into())
    }

    pub fn annotate(self, key: &str, value: &str) -> Self {
        self.edit(|object| object["metadata"]["annotations"][key] = json!(value))
    }

    /// Changes the Service object in any other way.
    pub fn edit(mut self, change: impl FnOnce(&mut Value)) -> Self {
        change(&mut self.object);
        self
    }

    /// Replaces its endpoints, given as addresses or as [`Endpoint`]s.
    pub fn backends(mut self, endpoints: impl IntoIterator<Item = impl Into<Endpoint>>) -> Self {
        self.endpoints = endpoints.into_iter().map(Into::into).collect();
        self
    }

    /// The Service alone.
    pub fn object(&self) -> Value {
        let mut object = self.object.clone();
        let spec = &mut object["spec"];
        spec["clusterIP"] = json!(self.cluster_ip.of(self.families[0]));
        spec["clusterIPs"] = self.families.iter().map(|&family| json!(self.cluster_ip.of(family))).collect();
        spec["ipFamilies"] = self.families.iter().map(|family| family.name()).collect();
        spec["ipFamilyPolicy"] = json!(if self.families.len() == 2 { "RequireDualStack" } else { "SingleStack" });
        object
    }

    /// A slice for each family, named `SERVICE-GROUP-FAMILY`. Slices of different groups add up.
    pub fn slices(&self, group: &str) -> Vec<Value> {
        let ports = self.object["spec"]["ports"].as_array().expect("a list of ports").iter();
        let ports: Value = ports
            .map(|port| json!({"name": port["name"], "protocol": port["protocol"], "port": port["targetPort"]}))
            .collect();
        let slice = |&family: &Family| {
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{}-{group}-{}", self.name(), family.name().to_lowercase()),
                    "namespace": self.object["metadata"]["namespace"],
                    "labels": {"kubernetes.io/service-name": self.name()},
                },
                "addressType": family.name(),
                "ports": ports,
                "endpoints": self.endpoints.iter().map(|endpoint| endpoint.entry(family)).collect::<Value>(),
            })
        };
        self.families.iter().map(slice).collect()
    }

    /// Its slices of the group "main", then the Service.
    pub fn objects(&self) -> Vec<Value> {
        let mut objects = self.slices("main");
        objects.push(self.object());
        objects
    }
}

/// One endpoint. Unless told otherwise it has no conditions, and so is ready, and is on no node.
#[derive(Clone, Debug)]
pub struct Endpoint {
    address: Dual,
    fields: Value,
}

impl From<Dual> for Endpoint {
    fn from(address: Dual) -> Self {
        Self { address, fields: json!({}) }
    }
}

impl Endpoint {
    /// An endpoint on the gateway's Node.
    pub fn local(address: Dual) -> Self {
        Self::from(address).with("nodeName", plan::NODE)
    }

    /// An endpoint on some other Node.
    pub fn remote(address: Dual) -> Self {
        Self::from(address).with("nodeName", "elsewhere")
    }

    pub fn unready(self) -> Self {
        self.with("conditions", json!({"ready": false, "serving": false}))
    }

    /// Terminating, and still serving.
    pub fn terminating(self) -> Self {
        self.with("conditions", json!({"ready": false, "serving": true, "terminating": true}))
    }

    /// Sets any field, such as `hints`.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields[key] = value.into();
        self
    }

    fn entry(&self, family: Family) -> Value {
        self.clone().with("addresses", json!([self.address.of(family)])).fields
    }
}

/// A Node with these InternalIPs.
pub fn node(name: &str, address: Dual) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": {"name": name},
        "status": {"addresses": address.both().map(|ip| json!({"type": "InternalIP", "address": ip}))},
    })
}
