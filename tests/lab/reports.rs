//! What a running `dpd` says about itself.

use causeway_lab::{Dpd, Netns, built_program, eventually, output_of};

/// Waits until `dpctl stats` has counted a drop for the reason, which shows that a silence was meant.
#[track_caller]
pub fn await_drop(dpd: &Dpd, reason: &str) {
    eventually(&format!("a drop counts as {reason}"), || dpd.ctl("stats")["drops"][reason].as_u64() > Some(0));
}

/// Waits until both `dpctl status` and the log have a warning that holds all the words.
#[track_caller]
pub fn await_warning(dpd: &Dpd, words: &[&str]) {
    let fits = |text: &str| words.iter().all(|word| text.contains(word));
    eventually(&format!("a warning has {words:?}"), || {
        let status = dpd.ctl("status");
        let warnings = status["warnings"].as_array().expect("a list of warnings");
        warnings.iter().any(|warning| fits(&warning.to_string())) && dpd.log().lines().any(fits)
    });
}

/// Waits until an interface is served.
#[track_caller]
pub fn await_interface(dpd: &Dpd, name: &str) {
    eventually(&format!("{name} is served"), || {
        attachment(dpd, name).is_some_and(|how| how == "tc" || how.starts_with("xdp"))
    });
}

pub fn attachment(dpd: &Dpd, name: &str) -> Option<String> {
    let status = dpd.ctl("status");
    let interface = status["interfaces"].as_array()?.iter().find(|interface| interface["name"] == name)?;
    Some(interface["attachment"].as_str()?.to_owned())
}

/// Waits until new flows are put to the host's firewall, or no longer are.
#[track_caller]
pub fn await_asking(host: &Netns, is_asking: bool) {
    eventually("dpd has seen the ruleset", || host.run("nft list tables").contains("causeway-questions") == is_asking);
    // The loop answers between two of its steps, so the workers know too.
    output_of(host.command(built_program("dpctl")).arg("status"));
}
