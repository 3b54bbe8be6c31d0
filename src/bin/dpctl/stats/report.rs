//! The counters as plain tables.

use std::io;

use super::Args;
use super::rates::{Rate, Rates};
use crate::output::{Output, PLAIN};
use crate::table;
use crate::units::{bytes, exact, list, nanoseconds, percent, percentiles, share, short};

pub fn print(args: &Args, rates: &Rates, out: &mut Output) -> io::Result<()> {
    summary(rates, out)?;
    let (stats, per_second) = (rates.now, |rate: Rate| short(rate.per_second));

    let verdicts = stats.total.by_verdict().into_iter().enumerate().map(|(index, (name, total))| {
        [name.into(), per_second(rates.total(|stats| stats.total.by_verdict()[index].1)), exact(total)]
    });
    table::print_section(out, ["VERDICT", ">PKT/S", ">PACKETS"], verdicts)?;
    let drops = rates.drops().into_iter().map(|(name, rate)| [name, per_second(rate), exact(rate.total)]);
    table::print_section(out, ["DROP REASON", ">PKT/S", ">PACKETS"], drops)?;

    let pressed = stats.services.iter().flat_map(|service| {
        service.gave_way.iter().map(|(resource, &count)| [service.name.to_string(), resource.clone(), exact(count)])
    });
    table::print_section(out, ["UNDER PRESSURE", "GAVE UP", ">TIMES"], pressed)?;

    let workers = stats.workers.iter().map(|worker| {
        let (packets, load) = rates.worker(worker);
        let [p50, p99] = [worker.latency.p50_ns, worker.latency.p99_ns]
            .map(|time| list((worker.latency.count > 0).then(|| nanoseconds(time as f64))));
        [worker.id.to_string(), list(worker.core), percent(load), per_second(packets), exact(packets.total), p50, p99]
    });
    table::print_section(out, ["WORKER", ">CORE", ">LOAD", ">PKT/S", ">PACKETS", ">P50", ">P99"], workers)?;

    let interfaces = stats.interfaces.iter().map(|interface| {
        [
            interface.name.clone(),
            per_second(rates.interface(interface, |it| it.rx_packets)),
            short(rates.interface(interface, |it| it.rx_bytes).bits_per_second()),
            per_second(rates.interface(interface, |it| it.tx_packets)),
            short(rates.interface(interface, |it| it.tx_bytes).bits_per_second()),
            exact(interface.dropped),
            exact(interface.kernel_drops.total()),
        ]
    });
    let headings = ["INTERFACE", ">IN PKT/S", ">IN BIT/S", ">OUT PKT/S", ">OUT BIT/S", ">DROPPED", ">KERNEL DROPS"];
    table::print_section(out, headings, interfaces)?;

    let egress = stats.egress.iter().map(|it| {
        [it.rule.to_string(), it.interface.clone(), exact(it.packets), bytes(it.bytes), exact(it.flows_created)]
    });
    table::print_section(out, ["EGRESS RULE", "INTERFACE", ">PACKETS", ">BYTES", ">FLOWS"], egress)?;

    let traffic = rates.traffic(args.top).into_iter().map(|row| {
        [
            row.name,
            per_second(row.packets),
            short(row.bytes.bits_per_second()),
            exact(row.packets.total),
            bytes(row.bytes.total),
            exact(row.flows.total),
            list(row.open_flows.map(exact)),
            list(row.dropped.map(|dropped| exact(dropped.total))),
        ]
    });
    table::print_section(
        out,
        ["SERVICE", ">PKT/S", ">BIT/S", ">PACKETS", ">BYTES", ">FLOWS", ">OPEN", ">DROPPED"],
        traffic,
    )?;
    match (&args.service, stats.services.len()) {
        (Some(name), 0) => {
            out.line(format_args!("{name} has had no traffic; `dpctl services` tells whether it exists"))
        }
        (_, count) if count > args.top => out.line(format_args!("and {} more; --top lists them", count - args.top)),
        _ => Ok(()),
    }
}

fn summary(rates: &Rates, out: &mut Output) -> io::Result<()> {
    let stats = rates.now;
    let (packets, octets) = (rates.total(|stats| stats.total.packets), rates.total(|stats| stats.total.bytes));
    let now = format!("{} pkt/s, {} bit/s", short(packets.per_second), short(octets.bits_per_second()));
    out.field("Traffic", PLAIN, format!("{now}; {} packets, {} in all", exact(packets.total), bytes(octets.total)))?;
    let carried = rates.total(|stats| stats.kernel.packets);
    let part = percent(share(carried.total, packets.total));
    out.field("Kernel", PLAIN, format!("{} pkt/s without a worker; {part} of all packets", short(carried.per_second)))?;
    let [flows, max, evicted] = [stats.flows, stats.max_flows, stats.flows_evicted].map(exact);
    let fill = percent(share(stats.flows, stats.max_flows));
    let new = short(rates.total(|stats| stats.flows_created).per_second);
    out.field("Flows", PLAIN, format!("{flows} of {max} ({fill}); {new} new/s, {evicted} evicted"))?;
    if let Some(it) = &stats.snat_ports {
        let ([used, total], fill) = ([it.used, it.total].map(exact), percent(it.share()));
        let ends = format!("{} from {} to {}", it.protocol, it.source, it.backend);
        out.field("SNAT", PLAIN, format!("{used} of {total} ports ({fill}) at the fullest: {ends}"))?;
    }
    out.field("Frames", PLAIN, format!("{} of {} free", exact(stats.free_frames), exact(stats.total_frames)))?;
    out.field("Latency", PLAIN, percentiles(&stats.latency))
}
