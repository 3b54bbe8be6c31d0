//! `dpctl access`.

use std::io;
use std::path::PathBuf;

use causeway_control::api::{Audience, Reach, ReachRequest, Reachable, Request, Trial, Who, parse_service_name};
use causeway_control::config::Config;
use causeway_dataplane::spec::ServiceName;
use causeway_tools::client::Client;
use clap::ArgGroup;

use crate::output::{BAD, Output, PLAIN};
use crate::replay::load_gateway;
use crate::roster::parse_name;
use crate::units::{list, range};
use crate::{flows, table};

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("question").required(true).args(["from", "to", "open"])))]
pub struct Args {
    /// List all that this client can reach
    #[arg(long, value_name = "ADDR|NAME")]
    from: Option<Who>,
    /// List all who can reach this Service
    #[arg(long, value_name = "NAMESPACE/SERVICE", value_parser = parse_service_name)]
    to: Option<ServiceName>,
    /// List the running gateway's open flows that --config would end
    #[arg(long, requires = "config")]
    open: bool,
    /// With --from: as if the address had this name
    #[arg(long, requires = "from", value_parser = parse_name)]
    name: Option<String>,
    /// With --from: where it comes in [default: by the route back to the client]
    #[arg(long, requires = "from", value_name = "NAME")]
    interface: Option<String>,
    /// Without --open, ask no daemon: take Services from this config's `manifests` and the network from its `offline`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args, client: &Client, out: &mut Output) -> anyhow::Result<()> {
    if let Some(path) = args.config.as_ref().filter(|_| args.open) {
        let trial = Trial { text: Config::text_of(path)?, path: path.display().to_string() };
        return flows::list_all(&Request::Trial(trial), "it would end no flow", client, out);
    }
    let offline = args.config.as_deref().map(load_gateway).transpose()?;
    // With no Service, a test that a client cannot reach one would pass whatever the policy.
    anyhow::ensure!(
        offline.as_ref().is_none_or(|gateway| gateway.builder().services().next().is_some()),
        "the config's `manifests` hold no Service; save them with `kubectl get services,endpointslices -A -o yaml`"
    );
    if let Some(from) = args.from {
        let request = ReachRequest { from, name: args.name, interface: args.interface };
        let reach = match offline {
            Some(gateway) => request.answer(gateway.builder())?,
            None => client.reach(request)?,
        };
        if out.is_json {
            out.json(&reach)
        } else {
            reach.iter().enumerate().try_for_each(|(n, it)| show_reach(it, n > 0, out))
        }?;
    } else if let Some(name) = args.to {
        let audience = match offline {
            Some(gateway) => Audience::of(gateway.builder(), &name)?,
            None => client.audience(name)?,
        };
        if out.is_json { out.json(&audience) } else { show_audience(&audience, out) }?;
    }
    Ok(())
}

fn port(it: &Reachable) -> String {
    format!("{}/{}", it.port, it.protocol)
}

fn show_reach(reach: &Reach, follows: bool, out: &mut Output) -> io::Result<()> {
    if follows {
        out.line("")?;
    }
    let name = reach.client_name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    out.field("Client", PLAIN, format!("{}{name} on {}", list(reach.client), reach.interface))?;
    out.field("Zones", PLAIN, list(&reach.zones))?;
    if let Some(reason) = &reach.reason {
        return out.field("Reaches", BAD, format!("nothing ({reason})"));
    }
    match (reach.restricted, &reach.pods[..]) {
        (false, _) => out.field("Pods", PLAIN, "all: it is not under `access`")?,
        (true, []) => out.field("Pods", PLAIN, "none")?,
        (true, pods) => {
            pods.iter().try_for_each(|it| out.field("Pods", PLAIN, format!("{} by zone {}", it.grant, it.zone)))?
        }
    }
    if reach.services.is_empty() {
        out.field("Services", PLAIN, "none")?;
    }
    let row = |it: &Reachable| {
        let (zone, grant) = it.granted.as_ref().map(|it| (&it.zone, &it.grant)).unzip();
        [it.service.clone(), port(it), list(&it.frontends), list(zone), list(grant)]
    };
    table::print_section(out, ["SERVICE", "PORT", "AT", "ZONE", "GRANT"], reach.services.iter().map(row))
}

fn show_audience(audience: &Audience, out: &mut Output) -> io::Result<()> {
    out.field("Service", PLAIN, &audience.service)?;
    audience.rules.iter().try_for_each(|rule| out.field("Its rules", PLAIN, rule))?;
    let others = match &audience.unrestricted_interfaces[..] {
        [] => "the host".into(),
        open => format!("the host, and whoever is not under `access` on {}", open.join(", ")),
    };
    out.field("No grant", PLAIN, format!("is needed by {others}"))?;
    table::print_section(out, ["ZONE", "GRANT"], audience.zones.iter().map(|it| [it.zone.clone(), it.grant.clone()]))?;
    let clients = audience.clients.iter().map(|it| {
        let zone = it.ports.iter().find_map(|port| Some(&port.granted.as_ref()?.zone));
        [it.name.clone(), range(it.address), list(it.ports.iter().map(port)), list(zone)]
    });
    table::print_section(out, ["CLIENT", "ADDRESS", "PORTS", "BY ZONE"], clients)
}
