//! What happened between two samples of the counters.

use std::collections::BTreeMap;

use causeway_control::api::{InterfaceStats, ServiceStats, Stats, WorkerStats};

/// A counter, and how fast it grows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub total: u64,
    pub per_second: f64,
}

impl Rate {
    /// For a counter of bytes.
    pub fn bits_per_second(self) -> f64 {
        self.per_second * 8.0
    }
}

/// The traffic of a Service or a backend.
pub struct Traffic {
    pub name: String,
    pub packets: Rate,
    pub bytes: Rate,
    pub flows: Rate,
    /// This and `dropped` are not counted for a backend.
    pub open_flows: Option<u64>,
    pub dropped: Option<Rate>,
}

pub struct Rates<'a> {
    earlier: &'a Stats,
    pub now: &'a Stats,
    seconds: f64,
}

impl<'a> Rates<'a> {
    pub fn between(earlier: &'a Stats, now: &'a Stats) -> Self {
        // After a restart the samples have nothing in common, and there are no rates until the next.
        let earlier = if now.uptime_seconds < earlier.uptime_seconds { now } else { earlier };
        Self { earlier, now, seconds: (now.uptime_seconds - earlier.uptime_seconds).max(1e-3) }
    }

    fn of<T>(&self, earlier: Option<&T>, now: &T, counter: impl Fn(&T) -> u64) -> Rate {
        let total = counter(now);
        Rate { total, per_second: total.saturating_sub(earlier.map_or(0, counter)) as f64 / self.seconds }
    }

    pub fn total(&self, counter: impl Fn(&Stats) -> u64) -> Rate {
        self.of(Some(self.earlier), self.now, counter)
    }

    pub fn interface(&self, now: &InterfaceStats, counter: impl Fn(&InterfaceStats) -> u64) -> Rate {
        self.of(self.earlier.interfaces.iter().find(|earlier| earlier.name == now.name), now, counter)
    }

    /// A worker's packets, and the share of its time that they took.
    pub fn worker(&self, now: &WorkerStats) -> (Rate, f64) {
        let earlier = self.earlier.workers.iter().find(|earlier| earlier.id == now.id);
        let busy = now.busy_seconds - earlier.map_or(0.0, |earlier| earlier.busy_seconds);
        (self.of(earlier, now, |worker| worker.counters.packets), (busy / self.seconds).clamp(0.0, 1.0))
    }

    /// Each reason that has occurred, the kernel's included; the fastest growing first.
    pub fn drops(&self) -> Vec<(String, Rate)> {
        let (earlier, now) = (drops(self.earlier), drops(self.now));
        let occurred = now.iter().filter(|(_, count)| **count > 0);
        let rates = occurred.map(|(name, count)| (name.clone(), self.of(earlier.get(name), count, |count| *count)));
        busiest_first(rates.collect(), |(_, rate)| *rate)
    }

    /// The busiest first.
    fn services(&self) -> Vec<Traffic> {
        let earlier: BTreeMap<_, _> = self.earlier.services.iter().map(|service| (&service.name, service)).collect();
        let rows = self.now.services.iter().map(|now| {
            let earlier = earlier.get(&now.name).copied();
            Traffic {
                name: now.name.to_string(),
                packets: self.of(earlier, now, |service| service.packets),
                bytes: self.of(earlier, now, |service| service.bytes),
                flows: self.of(earlier, now, |service| service.flows_created),
                open_flows: Some(now.flows),
                dropped: Some(self.of(earlier, now, |service| service.dropped)),
            }
        });
        busiest_first(rows.collect(), |row| row.packets)
    }

    /// The busiest first.
    fn backends(&self, service: &ServiceStats) -> Vec<Traffic> {
        let earlier = self.earlier.services.iter().filter(|earlier| earlier.name == service.name);
        let earlier: BTreeMap<_, _> =
            earlier.flat_map(|it| &it.backends).map(|backend| (backend.address, backend)).collect();
        let rows = service.backends.iter().map(|now| {
            let earlier = earlier.get(&now.address).copied();
            Traffic {
                name: format!("  {}", now.address),
                packets: self.of(earlier, now, |backend| backend.packets),
                bytes: self.of(earlier, now, |backend| backend.bytes),
                flows: self.of(earlier, now, |backend| backend.flows_created),
                open_flows: None,
                dropped: None,
            }
        });
        busiest_first(rows.collect(), |row| row.packets)
    }

    /// The Services, and if there is only one, its backends after it.
    pub fn traffic(&self, top: usize) -> Vec<Traffic> {
        let mut rows = self.services();
        rows.truncate(top);
        if let [only] = self.now.services.as_slice() {
            rows.extend(self.backends(only));
        }
        rows
    }
}

fn drops(stats: &Stats) -> BTreeMap<String, u64> {
    let mut drops = stats.drops.clone();
    for (reason, count) in stats.interfaces.iter().flat_map(|interface| interface.kernel_drops.by_name()) {
        *drops.entry(format!("kernel {reason}")).or_default() += count;
    }
    drops
}

fn busiest_first<T>(mut rows: Vec<T>, rate: impl Fn(&T) -> Rate) -> Vec<T> {
    rows.sort_by(|a, b| rate(b).per_second.total_cmp(&rate(a).per_second).then(rate(b).total.cmp(&rate(a).total)));
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_follow_the_daemons_clock_and_are_zero_across_a_restart() {
        let sample = |uptime_seconds, flows_created| Stats { uptime_seconds, flows_created, ..Stats::default() };
        let rate = |earlier, now| Rates::between(&earlier, &now).total(|stats| stats.flows_created);
        assert_eq!(rate(sample(10.0, 100), sample(12.0, 150)), Rate { total: 150, per_second: 25.0 });
        assert_eq!(rate(sample(10.0, 100), sample(1.0, 150)), Rate { total: 150, per_second: 0.0 });
    }
}
