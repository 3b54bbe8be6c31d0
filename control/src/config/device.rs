//! The DPDK device that an interface names.

use std::fmt;
use std::path::Path;

const MEMIF_OPTIONS: [&str; 8] = ["id", "role", "bsize", "rsize", "socket", "socket-abstract", "mac", "secret"];

/// It shows as its name alone, since its options may hold a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceConfig {
    /// A whole PCI address in lower case, or a virtual device's name.
    pub name: String,
    /// Each is `key=value`.
    pub options: Vec<String>,
}

impl DeviceConfig {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut parts = text.split(',').map(str::trim);
        let first = parts.next().unwrap_or_default();
        let is_virtual = first.len() < 32
            && ["net_", "eth_", "virtio_user"].iter().any(|prefix| first.starts_with(prefix))
            && first.chars().all(|sign| sign.is_ascii_alphanumeric() || "_-".contains(sign));
        let name = pci_address(first).or(is_virtual.then(|| first.into()));
        let options = Vec::from_iter(parts.filter(|option| !option.is_empty()).map(String::from));
        let name = name.filter(|_| options.iter().all(|it| it.contains('=') && !it.contains(char::is_control)));
        // At an option that it does not know, the memif driver drops them all, the secret too, and says nothing.
        let is_known = |option: &String| option.split_once('=').is_none_or(|(key, _)| MEMIF_OPTIONS.contains(&key));
        if is_memif(first) && !options.iter().all(is_known) {
            return Err(format!("a memif device with only these options: {}", MEMIF_OPTIONS.join(", ")));
        }
        name.map(|name| Self { name, options }).ok_or_else(|| {
            "a PCI address such as \"0000:00:04.0\", or a virtual device such as \"net_memif0,role=server\"".into()
        })
    }

    pub fn is_pci(&self) -> bool {
        self.name.contains(':')
    }

    pub fn is_memif(&self) -> bool {
        is_memif(&self.name)
    }

    /// As DPDK takes it.
    pub fn arguments(&self) -> String {
        [&[self.name.clone()][..], &self.options].concat().join(",")
    }

    /// Whether its MAC is the same at every opening. Most virtual devices draw a new one.
    pub fn has_fixed_mac(&self) -> bool {
        self.is_pci() || self.option("mac").is_some()
    }

    /// A memif client looks for its server only as it is opened.
    pub fn connects_once(&self) -> bool {
        self.is_memif() && self.option("role") != Some("server")
    }

    /// The file at which a memif server listens, unless its socket is abstract.
    pub fn socket_file(&self) -> Option<&Path> {
        let is_file = self.option("role") == Some("server") && self.option("socket-abstract") == Some("no");
        is_file.then(|| Path::new(self.option("socket").unwrap_or("/run/memif.sock")))
    }

    fn option(&self, key: &str) -> Option<&str> {
        self.options.iter().find_map(|option| option.strip_prefix(key)?.strip_prefix('='))
    }
}

impl fmt::Display for DeviceConfig {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn is_memif(name: &str) -> bool {
    name.starts_with("net_memif")
}

/// `lspci` leaves out a domain of zero.
fn pci_address(text: &str) -> Option<String> {
    let (slot, function) = text.split_once('.')?;
    let hex = |part| u32::from_str_radix(part, 16).ok();
    let (domain, bus, device) = match slot.split(':').map(hex).collect::<Option<Vec<_>>>()?[..] {
        [bus, device] => (0, bus, device),
        [domain, bus, device] => (domain, bus, device),
        _ => return None,
    };
    let function = hex(function).filter(|&function| bus < 256 && device < 32 && function < 8)?;
    Some(format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
}
