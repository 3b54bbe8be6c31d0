//! Reads one value of the config as the type that its key takes, or says what to write instead.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;

use super::error::{Fault, likely_meant, quoted};
use super::keys;
use super::yaml::{Node, Value};

pub(super) type Read<T> = Result<T, Fault>;

/// A value, and the key that it was given for.
#[derive(Clone)]
pub(super) struct Field<'a> {
    node: Node<'a>,
    /// As in `keys::KEYS`.
    path: String,
}

/// A mapping that holds only known keys.
pub(super) struct Section<'a>(Field<'a>);

impl<'a> Section<'a> {
    fn child(&self, key: &str, node: Node<'a>) -> Field<'a> {
        debug_assert!(keys::under(&self.0.path).contains(&key), "{key} is not in KEYS");
        let dot = if self.0.path.is_empty() { "" } else { "." };
        Field { node, path: format!("{}{dot}{key}", self.0.path) }
    }

    fn given(&self, key: &str) -> Option<Field<'a>> {
        self.0.node.get(key).map(|node| self.child(key, node.clone()))
    }

    /// A key with no value counts as absent.
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.given(key).filter(|field| !field.node.is_null())
    }

    pub fn optional<T>(&self, key: &str, read: impl FnOnce(&Field<'a>) -> Read<T>) -> Read<Option<T>> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn or<T>(&self, key: &str, default: T, read: impl FnOnce(&Field<'a>) -> Read<T>) -> Read<T> {
        Ok(self.optional(key, read)?.unwrap_or(default))
    }

    pub fn required(&self, key: &str, example: &str) -> Read<Field<'a>> {
        self.get(key).ok_or_else(|| self.0.fault(format!("{} has no `{key}`; add {example}", self.0.name())))
    }

    pub fn list<T>(&self, key: &str, read: impl FnMut(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        self.or(key, Vec::new(), |field| field.list(read))
    }

    /// A list whose absence means more than an empty one does. A key with no value could be meant as either.
    pub fn restriction<T>(&self, key: &str, read: impl FnMut(&Field<'a>) -> Read<T>) -> Read<Option<Vec<T>>> {
        match self.given(key) {
            Some(field) if field.node.is_null() => Err(field.expected("a list, `[]` for none, or remove the key")),
            field => field.map(|field| field.list(read)).transpose(),
        }
    }

    /// An absent section reads as an empty one.
    pub fn section(&self, key: &str) -> Read<Section<'a>> {
        let empty = || self.child(key, Node { line: self.0.node.line, value: Value::Null });
        self.get(key).unwrap_or_else(empty).section()
    }

    /// A mapping from names that the user chooses.
    pub fn named(&self, key: &str) -> Read<Vec<(Field<'a>, Field<'a>)>> {
        let Some(field) = self.get(key) else { return Ok(Vec::new()) };
        let Value::Map(entries) = &field.node.value else {
            return Err(field.expected("a mapping, as in `NAME: {...}`"));
        };
        let child = |node| Field { node, path: format!("{}.*", field.path) };
        let name = |entry: &super::yaml::Entry<'a>| Node { line: entry.line, value: Value::Scalar(entry.key.clone()) };
        Ok(entries.iter().map(|entry| (child(name(entry)), child(entry.value.clone()))).collect())
    }
}

impl<'a> Field<'a> {
    pub fn root(node: Node<'a>) -> Self {
        Self { node, path: String::new() }
    }

    pub fn name(&self) -> String {
        match self.path.strip_suffix("[]").or(self.path.strip_suffix(".*")) {
            Some(parent) => format!("an entry of `{}`", parent.replace("[]", "")),
            None if self.path.is_empty() => "the config".into(),
            None => format!("`{}`", self.path.replace("[]", "")),
        }
    }

    pub fn fault(&self, message: impl Into<String>) -> Fault {
        Fault::at(self.node.line, message)
    }

    pub fn expected(&self, what: &str) -> Fault {
        self.fault(format!("{} is {}; write {what}", self.name(), self.node.describe()))
    }

    pub fn section(&self) -> Read<Section<'a>> {
        let known = keys::under(&self.path);
        if !matches!(self.node.value, Value::Map(_) | Value::Null) {
            return Err(self.expected(&format!("a mapping with keys out of {}", known.join(", "))));
        }
        let Some(unknown) = self.node.entries().iter().find(|entry| !known.contains(&&*entry.key)) else {
            return Ok(Section(self.clone()));
        };
        let remedy = match likely_meant(&unknown.key, known.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None => format!("the keys here are {}", known.join(", ")),
        };
        Err(Fault::at(unknown.line, format!("unknown key {} in {}; {remedy}", quoted(&unknown.key), self.name())))
    }

    pub fn list<T>(&self, mut read: impl FnMut(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let Value::List(items) = &self.node.value else { return Err(self.expected("a list, as in `[a, b]`")) };
        items.iter().map(|item| read(&Field { node: item.clone(), path: format!("{}[]", self.path) })).collect()
    }

    pub fn filled_list<T>(&self, read: impl FnMut(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let items = self.list(read)?;
        if items.is_empty() {
            return Err(self.fault(format!("{} is an empty list; add at least one entry", self.name())));
        }
        Ok(items)
    }

    /// Reads the text, without the spaces around it, with `parse`. `what` says what would have been right.
    pub fn parsed<T>(&self, what: &str, parse: impl FnOnce(&str) -> Option<T>) -> Read<T> {
        self.node.text().and_then(|text| parse(text.trim())).ok_or_else(|| self.expected(what))
    }

    pub fn text(&self, what: &str, fits: impl FnOnce(&str) -> bool) -> Read<String> {
        self.parsed(what, |text| (!text.is_empty() && fits(text)).then(|| text.to_owned()))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Read<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| format!("`{word}`")).collect();
        self.parsed(&words.join(" or "), |text| choices.iter().find(|(word, _)| *word == text).map(|choice| choice.1))
    }

    pub fn boolean(&self) -> Read<bool> {
        self.node.boolean().ok_or_else(|| self.expected("`true` or `false`"))
    }

    pub fn number(&self, range: RangeInclusive<u32>) -> Read<u32> {
        let number = self.node.integer().and_then(|n| u32::try_from(n).ok()).filter(|n| range.contains(n));
        let (low, high) = range.into_inner();
        number.ok_or_else(|| self.expected(&format!("a whole number from {low} to {high}, in plain digits")))
    }

    pub fn duration(&self, range: RangeInclusive<Duration>) -> Read<Duration> {
        let what = format!("a time from {:?} to {:?}, such as 30, 30s or 500ms", range.start(), range.end());
        self.parsed(&what, |text| duration(text).filter(|time| range.contains(time)))
    }

    pub fn seconds(&self, range: RangeInclusive<u32>) -> Read<u32> {
        let what = format!("whole seconds from {} to {}, such as 30, 30s, 5m or 2h", range.start(), range.end());
        self.parsed(&what, |text| {
            let time = duration(text).filter(|time| time.subsec_nanos() == 0)?;
            u32::try_from(time.as_secs()).ok().filter(|seconds| range.contains(seconds))
        })
    }

    /// An address that a packet may come from.
    pub fn address(&self) -> Read<IpAddr> {
        self.parsed("a unicast address with no prefix length, such as 192.0.2.1", |text| {
            address(text).filter(|ip| !ip.is_unspecified() && !ip.is_multicast() && !ip.is_loopback())
        })
    }

    /// An address with its prefix length, host bits kept.
    pub fn address_on_link(&self) -> Read<IpNet> {
        self.parsed("an address with its prefix length, such as 192.0.2.1/24", prefix)
    }

    pub fn range(&self) -> Read<IpNet> {
        match self.parsed("one range, such as 10.0.0.0/8 or fd00::/48", prefix)? {
            net if is_mistyped_range(net) => {
                Err(self.expected(&format!("a longer prefix, or {} if so wide a range is meant", net.trunc())))
            }
            net => Ok(net.trunc()),
        }
    }

    /// A prefix, or `FIRST-LAST`.
    pub fn address_span(&self) -> Read<RangeInclusive<IpAddr>> {
        self.parsed("a range such as 192.0.2.16/28 or 192.0.2.10-192.0.2.20", |text| {
            let (first, last) = match text.split_once('-') {
                Some((first, last)) => (address(first.trim())?, address(last.trim())?),
                None => prefix(text).map(|net| (net.network(), net.broadcast()))?,
            };
            let usable = |ip: IpAddr| !ip.is_unspecified() && !ip.is_multicast() && !ip.is_loopback();
            (first.is_ipv4() == last.is_ipv4() && first <= last && usable(first) && usable(last))
                .then_some(first..=last)
        })
    }

    pub fn ports(&self) -> Read<RangeInclusive<u16>> {
        self.parsed("FIRST-LAST within 1-65535, the lower first, such as 49152-65535", |text| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (0 < first && first <= last).then_some(first..=last)
        })
    }

    /// An empty text turns the listener off.
    pub fn bind_address(&self) -> Read<Option<SocketAddr>> {
        self.parsed("ADDRESS:PORT, such as 127.0.0.1:10249 or \"[::]:10256\", or \"\" for none", |text| match text {
            "" => Some(None),
            _ if text.starts_with(':') => format!("0.0.0.0{text}").parse().ok().map(Some),
            _ => text.parse().ok().map(Some),
        })
    }
}

/// Refuses IPv4 written as IPv6, which no packet would ever match.
fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|ip: &IpAddr| ip.to_canonical() == *ip)
}

/// A bare address is a range of one.
fn prefix(text: &str) -> Option<IpNet> {
    match text.split_once('/') {
        Some((ip, length)) => IpNet::new(address(ip)?, length.parse().ok()?).ok(),
        None => address(text).map(IpNet::from),
    }
}

/// Bare seconds, or numbers with units as in `1h30m`.
fn duration(text: &str) -> Option<Duration> {
    if text.bytes().all(|c| c.is_ascii_digit()) {
        return text.parse().ok().filter(|_| !text.starts_with('0')).map(Duration::from_secs);
    }
    let (mut rest, mut millis) = (text, 0.0);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, after) = after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        let units = [("ms", 1.0), ("s", 1e3), ("m", 60e3), ("h", 3600e3), ("d", 86400e3)];
        millis += number.parse::<f64>().ok()? * units.iter().find(|(name, _)| *name == unit.trim())?.1;
        rest = after;
    }
    Some(Duration::from_millis(millis.round() as u64))
}

/// No link is this wide, so host bits show that the length has lost a digit.
pub(crate) fn is_mistyped_range(net: IpNet) -> bool {
    net != net.trunc() && net.prefix_len() < if net.addr().is_ipv6() { 16 } else { 8 }
}
