//! How each kind of value is written in the config. A field names its kind in `#[serde(with = "As::<...>")]`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::Deserializer;
use serde::de::{Error, Visitor};
use serde_with::DeserializeAs;

use super::yaml::integer;
use super::{ApiAccess, DeviceConfig, is_pattern, parse_client_name};

/// Parses a scalar without the spaces around it. The function's error is what to write instead.
struct Parser<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Parser<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.0(text.trim()).map_err(E::custom)
    }
}

/// Declares `Kind -> Value`, read by a function from text to the value, or to what to write instead.
macro_rules! spelling {
    ($kind:ident $(<$($bound:ident),+>)? -> $value:ty, $parse:expr) => {
        pub(super) struct $kind $(<$(const $bound: u32),+>)?;

        impl<'de, $($(const $bound: u32),+)?> DeserializeAs<'de, $value> for $kind $(<$($bound),+>)? {
            fn deserialize_as<D: Deserializer<'de>>(from: D) -> Result<$value, D::Error> {
                from.deserialize_str(Parser($parse))
            }
        }
    };
}

fn or_write<T>(value: Option<T>, what: impl Into<String>) -> Result<T, String> {
    value.ok_or_else(|| what.into())
}

fn word(text: &str, fits: bool, what: &str) -> Result<String, String> {
    or_write((fits && !text.is_empty()).then(|| text.to_owned()), what)
}

spelling!(Path -> PathBuf, |text| word(text, !text.contains(char::is_control), "a path").map(PathBuf::from));
spelling!(Kubeconfig -> ApiAccess, |text| match text {
    "in-cluster" => Ok(ApiAccess::InCluster),
    _ => word(text, !text.contains(char::is_control), "a path").map(|path| ApiAccess::Kubeconfig(path.into())),
});

spelling!(NodeName -> String, |text| word(text, is_free_of(text, ""), "a Node's name, with no spaces"));
spelling!(ZoneName -> String, |text| word(text, is_free_of(text, ","), "a zone's name with no comma or space"));
spelling!(PoolName -> String, |text| word(text, true, "a name"));
spelling!(Class -> String, |text| word(text, is_free_of(text, ""), "a class such as example.com/causeway"));
spelling!(ObjectName -> String, |text| {
    word(text, is_object_name(text), "a name of lower-case letters, digits, `-` and `.`")
});
spelling!(Namespace -> String, |text| {
    word(text, is_object_name(text) && !text.contains('.'), "a name of lower-case letters, digits and `-`")
});
spelling!(ClientName -> String, parse_client_name);
spelling!(ClientPattern -> String, |text| {
    let what = "a name, or a pattern with `*` or `?`; addresses go under `sources`";
    word(text, parse_client_name(text).is_ok() && !text.contains(['[', ']', '|', '^', '{', '}']), what)
});
spelling!(NamespacePattern -> String, |text| {
    word(text, is_object_pattern(text), "a namespace, or a pattern with `*` or `?`, such as \"staging-*\"")
});
spelling!(ServicePattern -> String, |text| {
    let fits = text.split_once('/').is_some_and(|(namespace, name)| is_object_pattern(namespace) && is_object_pattern(name));
    word(text, fits, "NAMESPACE/NAME, in which either may be a pattern with `*` or `?`")
});
spelling!(LabelKey -> String, |text| word(text, is_label(text, "-_./"), "a label's key, such as app.kubernetes.io/name"));
spelling!(LabelValue -> String, |text| {
    or_write(is_label(text, "-_.").then(|| text.to_owned()), "a label's whole value, with no pattern")
});

fn is_object_pattern(text: &str) -> bool {
    is_object_name(&text.replace(['*', '?'], "x")) && !text.contains('.')
}

fn is_label(text: &str, signs: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c))
}

spelling!(Device -> DeviceConfig, DeviceConfig::parse);
spelling!(Interface -> String, interface);
spelling!(OneInterface -> String, |text| {
    word(&interface(text)?, !is_pattern(text), "the name of one interface that the pattern stands for")
});

fn interface(text: &str) -> Result<String, String> {
    let fits = text.replace('*', "").len() <= 15 && is_free_of(text, "/:,[]");
    word(text, fits, "an interface's name of up to 15 bytes, or a pattern with `*` or `?`")
}

/// Whether `text` has no space, no control character and none of `signs`.
fn is_free_of(text: &str, signs: &str) -> bool {
    !text.contains(|c: char| c.is_whitespace() || c.is_control() || signs.contains(c))
}

fn is_object_name(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || c == '-' || c == '.')
}

spelling!(LogLevel -> tracing::Level, |text| {
    let level = text.parse().ok().filter(|_| text.bytes().all(|c| c.is_ascii_lowercase()) && !text.is_empty());
    or_write(level, "`error` or `warn` or `info` or `debug` or `trace`")
});

spelling!(Number<LOW, HIGH> -> u32, |text| number(text, LOW..=HIGH));
spelling!(Size<LOW, HIGH> -> usize, |text| number(text, LOW..=HIGH).map(|size| size as usize));
spelling!(RoutingTable -> u32, |text| match number(text, 1..=u32::MAX)? {
    252..=255 => Err("another number: tables 252 to 255 are the kernel's own".into()),
    table => Ok(table),
});

fn number(text: &str, range: RangeInclusive<u32>) -> Result<u32, String> {
    let number = integer(text).and_then(|n| u32::try_from(n).ok()).filter(|n| range.contains(n));
    or_write(number, format!("a whole number from {} to {}, in plain digits", range.start(), range.end()))
}

spelling!(Timeout -> u32, |text| seconds(text, 30 * 86_400));
spelling!(LeaseTime -> Duration, |text| seconds(text, 3600).map(|seconds| Duration::from_secs(seconds.into())));
spelling!(ProbeTime -> Duration, |text| {
    let time = parse_time(text).filter(|time| (Duration::from_millis(10)..=Duration::from_secs(3600)).contains(time));
    or_write(time, "a time from 10ms to 3600s, such as 30, 30s or 500ms")
});

fn seconds(text: &str, most: u32) -> Result<u32, String> {
    let whole = parse_time(text).filter(|time| time.subsec_nanos() == 0);
    let seconds = whole.and_then(|time| time.as_secs().try_into().ok()).filter(|seconds| (1..=most).contains(seconds));
    or_write(seconds, format!("whole seconds from 1 to {most}, such as 30, 30s, 5m or 2h"))
}

/// Bare seconds, or numbers with units as in `1h30m`.
pub fn parse_time(text: &str) -> Option<Duration> {
    // `humantime` panics on sums near 2^64 seconds, which take more digits than this.
    const LONGEST: usize = 20;
    match text.parse() {
        Ok(seconds) if !text.starts_with('0') => Some(Duration::from_secs(seconds)),
        _ if text.len() > LONGEST => None,
        _ if text.starts_with('.') => humantime::parse_duration(&format!("0{text}")).ok(),
        _ => humantime::parse_duration(text).ok(),
    }
}

spelling!(Address -> IpAddr, |text| {
    or_write(address(text).filter(is_unicast), "a unicast address with no prefix length, such as 192.0.2.1")
});
spelling!(LinkAddress -> IpNet, |text| {
    or_write(parse_prefix(text), "an address with its prefix length, such as 192.0.2.1/24")
});
spelling!(Range -> IpNet, |text| match or_write(parse_prefix(text), "one range, such as 10.0.0.0/8 or fd00::/48")? {
    net if is_mistyped_range(net) => Err(format!("a longer prefix, or {} if so wide a range is meant", net.trunc())),
    net => Ok(net.trunc()),
});
spelling!(AddressSpan -> RangeInclusive<IpAddr>, |text| {
    let ends = match text.split_once('-') {
        Some((first, last)) => address(first.trim()).zip(address(last.trim())),
        None => parse_prefix(text).map(|net| (net.network(), net.broadcast())),
    };
    let ends = ends.filter(|(a, b)| a.is_ipv4() == b.is_ipv4() && a <= b && is_unicast(a) && is_unicast(b));
    or_write(ends.map(|(first, last)| first..=last), "a range such as 192.0.2.16/28 or 192.0.2.10-192.0.2.20")
});
spelling!(PortSpan -> RangeInclusive<u16>, |text| {
    or_write(ports(text), "FIRST-LAST within 1-65535, the lower first, such as 49152-65535")
});
spelling!(Ports -> RangeInclusive<u16>, |text| or_write(ports(text), "a port's number, or a span such as 8000-8099"));
spelling!(Collector -> SocketAddr, |text| {
    const IPFIX_PORT: u16 = 4739;
    let collector = text.parse().ok().or(address(text).map(|ip| SocketAddr::new(ip, IPFIX_PORT)));
    let collector = collector.filter(|it| it.port() != 0 && !it.ip().is_unspecified());
    or_write(collector, "the collector's ADDRESS:PORT, such as 192.0.2.9:4739 or \"[fd00::9]:4739\"")
});
spelling!(PeerAddress -> SocketAddr, |text| {
    let any = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let address = format!("{any}{text}").parse().ok().filter(|it: &SocketAddr| it.port() != 0 && !it.ip().is_loopback());
    or_write(address, "ADDRESS:PORT at which the other gateways reach this one, or \":10257\" for its Node's address")
});
spelling!(BindAddress -> Option<SocketAddr>, |text| {
    let any = if text.starts_with(':') { "0.0.0.0" } else { "" };
    let address = if text.is_empty() { Some(None) } else { format!("{any}{text}").parse().ok().map(Some) };
    or_write(address, "ADDRESS:PORT, such as 127.0.0.1:10249 or \"[::]:10256\", or \"\" for none")
});

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|span| *span.start() > 0 && !span.is_empty())
}

/// Refuses IPv4 written as IPv6, which no packet would ever match.
fn address(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|ip: &IpAddr| ip.to_canonical() == *ip)
}

fn is_unicast(ip: &IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && !ip.is_loopback()
}

/// An address and its prefix length, host bits kept. A bare address is a range of one.
pub fn parse_prefix(text: &str) -> Option<IpNet> {
    // `IpNet`'s own parser takes leading zeros, which other programs read as octal.
    match text.split_once('/') {
        Some((ip, length)) => IpNet::new(address(ip)?, length.parse().ok()?).ok(),
        None => address(text).map(IpNet::from),
    }
}

/// No link is this wide, so host bits show that the length has lost a digit.
pub fn is_mistyped_range(net: IpNet) -> bool {
    net != net.trunc() && net.prefix_len() < if net.addr().is_ipv6() { 16 } else { 8 }
}
