//! Putting an `ExplainRequest` to the pipeline, for the daemon and for `dpctl explain --config` alike.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use causeway_dataplane::spec::{FrontendKind, PortSpec, Protocol, ServiceName};
use causeway_dataplane::{
    Consult, DropReason, FlowTable, LinkId, Question, Tables, TablesBuilder, Tick, Verdict, explain,
};

use super::{ExplainRequest, Explanation, Outcome, Step, Target};

/// Stands for the client's port when none is given. It is in the usual ephemeral range, and below the default SNAT range.
const ANY_PORT: u16 = 40_000;
/// How many names an error lists, and how many other frontends an answer mentions.
const MAX_LISTED: usize = 8;

/// Why a request names no packet.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExplainError {
    #[error("no interface is named {name:?}; there are {known}")]
    Interface { name: String, known: String },
    #[error("no Service {0} is served; `dpctl services` lists those that are")]
    Service(ServiceName),
    #[error("name one of the ports of {service}: {known}")]
    Port { service: ServiceName, known: String },
    #[error("{to} has no frontend in the family of {from}; ask from an address of the other family")]
    Family { to: String, from: IpAddr },
    #[error("no client is named {0:?}, nor is that an address; `dpctl client list` shows the names")]
    Client(String),
    #[error("no route leads back to {0}; say where it comes in with --interface")]
    NoRoute(IpAddr),
}

impl ExplainRequest {
    /// What the pipeline would do now.
    pub fn answer(
        &self,
        builder: &TablesBuilder,
        table: &FlowTable,
        now: Tick,
        consult: Consult<'_>,
    ) -> Result<Explanation, ExplainError> {
        let tables = builder.tables();
        let link = self.interface.as_deref().map(|name| link_named(tables, name)).transpose()?;
        let (protocol, mut frontends) = match &self.to {
            Target::Address(address) => (self.protocol.unwrap_or(Protocol::Tcp), vec![*address]),
            Target::Service { name, port } => self.frontends(builder, name, port.as_deref())?,
        };
        let addresses = self.from.addresses(builder)?;
        let fitting = addresses.iter().find(|it| frontends.iter().any(|frontend| frontend.is_ipv6() == it.is_ipv6()));
        let from = SocketAddr::new(*fitting.unwrap_or(&addresses[0]), self.from_port.unwrap_or(ANY_PORT));
        frontends.retain(|frontend| frontend.is_ipv6() == from.is_ipv6());
        let ask = |&to: &SocketAddr| (to, explain(tables, table, now, &Question { protocol, from, to, link }, consult));
        let mut answers: Vec<_> = frontends.iter().take(MAX_LISTED).map(ask).collect();
        // An outsider who names a Service means its node port rather than its ClusterIP.
        answers.sort_by_key(|(_, told)| told.verdict == Verdict::Dropped(DropReason::InternalOnly));

        let mut answers = answers.into_iter();
        let (_, told) =
            answers.next().ok_or_else(|| ExplainError::Family { to: self.to.to_string(), from: from.ip() })?;
        let steps = told.steps.into_iter().map(|step| Step { step: step.topic.into(), text: step.text });
        let others = answers
            .map(|(to, told)| Step { step: "also".into(), text: format!("to {to}: {}", Outcome::from(told.verdict)) });
        Ok(Explanation {
            outcome: told.verdict.into(),
            service: told.service,
            backend: told.backend,
            source: told.source,
            steps: steps.chain(others).collect(),
            remedy: told.remedy,
        })
    }

    /// The protocol and the frontends of a Service's port, the most public first.
    fn frontends(
        &self,
        builder: &TablesBuilder,
        name: &ServiceName,
        wanted: Option<&str>,
    ) -> Result<(Protocol, Vec<SocketAddr>), ExplainError> {
        let service = builder.service(name).ok_or_else(|| ExplainError::Service(name.clone()))?;
        let is_named =
            |port: &&PortSpec| wanted.is_none_or(|wanted| wanted == port.name || wanted.parse() == Ok(port.port));
        let carries =
            |port: &&PortSpec| self.protocol.is_none_or(|asked| asked == port.protocol || asked == Protocol::Icmp);
        let mut ports: Vec<_> = service.ports.iter().filter(is_named).filter(carries).collect();
        ports.sort_by_key(|port| port.protocol);
        let Some(&first) = ports.first().filter(|first| ports.iter().all(|port| port.port == first.port)) else {
            let known = service
                .ports
                .iter()
                .map(|port| format!("{}/{} {}", port.port, port.protocol, port.name).trim_end().into());
            return Err(ExplainError::Port { service: name.clone(), known: choices(known) });
        };
        let mut frontends: Vec<_> =
            ports.iter().filter(|port| port.protocol == first.protocol).flat_map(|port| &port.frontends).collect();
        frontends.sort_by_key(|frontend| {
            (matches!(frontend.kind, FrontendKind::ClusterIp | FrontendKind::NodePort), frontend.kind)
        });
        let addresses = frontends.into_iter().filter_map(|frontend| {
            let own =
                builder.policy().node_ports.addresses.iter().find(|own| own.is_ipv6() == frontend.address.is_ipv6());
            match frontend.kind {
                FrontendKind::NodePort => Some(SocketAddr::new(*own?, frontend.address.port())),
                _ => Some(frontend.address),
            }
        });
        Ok((self.protocol.unwrap_or(first.protocol), addresses.collect()))
    }
}

pub(super) fn link_named(tables: &Tables, name: &str) -> Result<LinkId, ExplainError> {
    tables.links().find(|(_, theirs, _)| *theirs == name).map(|(id, ..)| id).ok_or_else(|| ExplainError::Interface {
        name: name.into(),
        known: choices(tables.links().map(|(_, name, _)| name.into())),
    })
}

/// `a, b, c`, or past `most` of them `a, b and 7 more`. `None` if there is nothing to name.
pub fn listed(items: impl IntoIterator<Item = impl ToString>, most: usize) -> Option<String> {
    let mut items = items.into_iter();
    let names: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match (names.is_empty(), items.count()) {
        (true, _) => None,
        (false, 0) => Some(names.join(", ")),
        (false, more) => Some(format!("{} and {more} more", names.join(", "))),
    }
}

fn choices(names: impl Iterator<Item = String>) -> String {
    listed(BTreeSet::from_iter(names), MAX_LISTED).unwrap_or_default()
}
