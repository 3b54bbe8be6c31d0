//! Selecting flows and samples.

use std::net::SocketAddr;

use causeway_dataplane::spec::{Protocol, ServiceName};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Selects what meets every condition given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    /// Holds any of the addresses, before or after translation.
    pub address: Option<IpNet>,
    /// Is any of the ports, before or after translation.
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    pub service: Option<ServiceName>,
}

impl Filter {
    /// Whether something with this protocol, these ends and this Service is selected.
    pub fn matches(&self, protocol: Option<Protocol>, ends: &[SocketAddr], service: Option<&ServiceName>) -> bool {
        self.protocol.is_none_or(|wanted| protocol == Some(wanted))
            && self.address.is_none_or(|wanted| ends.iter().any(|end| wanted.contains(&end.ip())))
            && self.port.is_none_or(|wanted| ends.iter().any(|end| end.port() == wanted))
            && self.service.as_ref().is_none_or(|wanted| service == Some(wanted))
    }
}

/// Reads `namespace/name`, or a bare name in the namespace `default`.
pub fn parse_service_name(text: &str) -> Result<ServiceName, String> {
    let (namespace, name) = text.split_once('/').unwrap_or(("default", text));
    if namespace.is_empty() || name.is_empty() || name.contains(['/', ':']) {
        return Err("expected NAMESPACE/NAME, such as shop/web".into());
    }
    Ok(ServiceName { namespace: namespace.into(), name: name.into() })
}
