//! The names of the links that `dpd` makes, which no pattern in `interfaces` matches.

/// The two ends of the host port.
pub const KERNEL_END: &str = "causeway0";
pub const WORKER_END: &str = "causeway1";
/// The names of the pair that exported routes lead into start with this.
pub const EXPORT_PREFIX: &str = "causeway-bgp";

pub fn is_own_link(name: &str) -> bool {
    name == KERNEL_END || name == WORKER_END || name.starts_with(EXPORT_PREFIX)
}
