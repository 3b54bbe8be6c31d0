//! The messages of the control socket, and the filters in them.

use causeway_dataplane::spec::Protocol;
use causeway_dataplane::{DropReason, Verdict};

use super::*;

#[test]
fn sample_survives_json_and_is_filtered_by_either_side_of_the_translation() {
    let sample = Sample {
        time_ns: u64::MAX,
        outcome: Verdict::Dropped(DropReason::Zone).into(),
        protocol: Some(Protocol::Udp),
        source: "192.0.2.1:4000".parse().ok(),
        out_destination: "10.42.0.5:53".parse().ok(),
        before: vec![0, 0x7f, 0xff],
        ..Sample::default()
    };
    assert_eq!(serde_json::from_str::<Sample>(&serde_json::to_string(&sample).unwrap()).unwrap(), sample);
    let selects = |filter| sample.matches(&SampleQuery { filter, drops_only: true, snap_length: 0 });
    assert!(selects(Filter { address: "10.42.0.0/16".parse().ok(), port: Some(4000), ..Filter::default() }));
    assert!(!selects(Filter { address: "10.43.0.0/16".parse().ok(), ..Filter::default() }));
    assert!(!selects(Filter { port: Some(80), ..Filter::default() }));
    assert!(!selects(Filter { protocol: Some(Protocol::Tcp), ..Filter::default() }));
    assert!(!selects(Filter { service: parse_service_name("web").ok(), ..Filter::default() }));
}

#[test]
fn targets_are_addresses_with_ports_or_services() {
    for good in ["192.0.2.1:80", "[fd00::1]:53", "shop/web:80", "shop/web:http", "shop/web"] {
        assert_eq!(good.parse::<Target>().unwrap().to_string(), good);
    }
    for bad in ["192.0.2.1", "fd00::1", "192.0.2.1:99999", "web:80", "shop/web:", "/web:80", "a/b/c:80", ""] {
        assert!(bad.parse::<Target>().is_err(), "{bad}");
    }
}
