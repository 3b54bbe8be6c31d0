//! What is wrong or worth a warning now, by where it comes from.

use std::collections::BTreeMap;

/// Where a notice comes from, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Workers,
    FlowFile,
    Hooks,
    HostPolicy,
    Steering,
    LesserHooks,
    Kernel,
    Closed,
    Services,
    Amendments,
    StateDir,
    Drain,
    Leading,
    Ipv6,
    Links,
    Policy,
    SetAside,
    Capacity,
    Fleet,
}

impl Topic {
    /// Fails `/livez`.
    pub fn needs_restart(self) -> bool {
        self <= Self::FlowFile
    }

    /// Fails `/readyz` and `/healthz`: all traffic is better off with another gateway.
    pub fn makes_unfit(self) -> bool {
        self <= Self::HostPolicy
    }

    /// Traffic is being mishandled. The others are warnings.
    pub fn is_fault(self) -> bool {
        self <= Self::Steering
    }

    /// Something could not be done, and is tried again until it can.
    pub fn is_unapplied(self) -> bool {
        self == Self::Hooks || (Self::Steering..=Self::Ipv6).contains(&self)
    }

    fn log(self, line: &str) {
        if self.is_fault() { tracing::error!("{line}") } else { tracing::warn!("{line}") }
    }
}

/// Each line is logged when it first appears.
#[derive(Default)]
pub(super) struct Notices(BTreeMap<Topic, Vec<String>>);

impl Notices {
    pub fn set(&mut self, topic: Topic, lines: impl IntoIterator<Item = impl ToString>) {
        let lines: Vec<String> = lines.into_iter().map(|line| line.to_string()).collect();
        let known = self.0.entry(topic).or_default();
        lines.iter().filter(|line| !known.contains(line)).for_each(|line| topic.log(line));
        if let Some(past) = known.first().filter(|_| lines.is_empty() && topic.is_unapplied()) {
            tracing::info!("no longer so: {past}");
        }
        *known = lines;
    }

    pub fn lines(&self, of: impl Fn(Topic) -> bool) -> impl Iterator<Item = &String> {
        self.0.iter().filter(move |(topic, _)| of(**topic)).flat_map(|(_, lines)| lines)
    }

    /// Logs again what is still not applied.
    pub fn remind(&self) {
        for (topic, lines) in self.0.iter().filter(|(topic, _)| topic.is_unapplied()) {
            lines.iter().for_each(|line| topic.log(line));
        }
    }
}
