//! Causeway's package in a guest, under systemd.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use causeway_lab::{Guest, built_program, eventually, output_of, plan, scratch_dir};
use serde_json::{Value, json};

/// Where the guest itself answers as a lab server does, by TCP.
pub const HOST_PORT: u16 = 2222;
pub const HOST_SERVER: &str = r#"while read -r line; do
    [ "$line" != echo ] || exec cat
    echo "host $SOCAT_PEERADDR:$SOCAT_PEERPORT"
done"#;
const HOST_UNIT: &str = "[Service]
ExecStart=socat -t 60 -b 65536 TCP6-LISTEN:2222,ipv6only=0,reuseaddr,fork,nodelay 'EXEC:sh /etc/host-server'
[Install]
WantedBy=multi-user.target";

/// This build as a package, in its first or second revision.
pub fn package(revision: usize) -> &'static Path {
    fn build(revision: &str) -> PathBuf {
        let mut script = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/package"));
        script.env("CAUSEWAY_BIN", built_program("dpd").parent().unwrap());
        output_of(script.args(["--revision", revision, "--output"]).arg(scratch_dir("package").keep())).trim().into()
    }
    static PACKAGES: [LazyLock<PathBuf>; 2] = [LazyLock::new(|| build("1")), LazyLock::new(|| build("2"))];
    &PACKAGES[revision - 1]
}

/// A guest that has a server on [`HOST_PORT`], and is to have Causeway.
pub struct Gateway(Guest);

impl Deref for Gateway {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.0
    }
}

impl Gateway {
    pub fn new(guest: Guest) -> Self {
        guest.write("/etc/host-server", HOST_SERVER);
        guest.write("/etc/systemd/system/host-server.service", HOST_UNIT);
        guest.sh("systemctl enable --now host-server");
        Self(guest)
    }

    /// Installs the package, and gives it these objects as manifests.
    pub fn install(&self, objects: &[Value]) {
        std::fs::copy(package(1), self.share().join("causeway.deb")).unwrap();
        let leniency = if cfg!(feature = "dpdk") { "--force-depends" } else { "" };
        self.sh(&format!("dpkg --install {leniency} /share/causeway.deb"));
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.write("/etc/causeway/services.json", &list.to_string());
    }

    /// Writes a config that has only what no default could know. A running gateway follows soon, not at once.
    pub fn configure(&self, interfaces: Value) {
        let config = json!({
            "manifests": ["services.json"],
            "clusterCIDRs": plan::CLUSTER_CIDRS,
            "serviceCIDRs": plan::SERVICE_CIDRS,
            "interfaces": interfaces,
        });
        self.write("/etc/causeway/causeway.yaml", &config.to_string());
    }

    #[track_caller]
    pub fn restart(&self) {
        self.sh("systemctl restart causeway");
    }

    /// Sends a signal, such as `KILL`, to the process that systemd started.
    #[track_caller]
    pub fn signal(&self, name: &str) {
        self.sh(&format!("systemctl kill --kill-whom=main --signal={name} causeway"));
    }

    /// What `dpctl ARGUMENTS -o json` prints, once `dpd` answers.
    #[track_caller]
    pub fn ctl(&self, arguments: &str) -> Value {
        let text = self.sh(&format!(
            "until dpctl status >/dev/null || ((++n > 200)); do sleep 0.2; done; dpctl {arguments} -o json"
        ));
        serde_json::from_str(&text).unwrap()
    }

    /// What `dpctl status` says of an interface.
    #[track_caller]
    pub fn interface(&self, name: &str) -> Value {
        let status = self.ctl("status");
        status["interfaces"].as_array().unwrap().iter().find(|it| it["name"] == name).cloned().unwrap_or_default()
    }

    /// Waits until an interface is up and served so, with the words in the reason, and says what the status is then.
    #[track_caller]
    pub fn await_attachment(&self, name: &str, attachment: &str, words: &str) -> Value {
        let mut found = Value::Null;
        eventually(&format!("{name} is served by {attachment}, for a reason with {words:?}"), || {
            found = self.interface(name);
            let has_sockets = attachment == "tc" || found["queues"] != 0;
            let has_reason = found["reason"].as_str().is_some_and(|reason| reason.contains(words));
            found["attachment"] == attachment && found["up"] == true && has_sockets && has_reason
        });
        found
    }

    /// How often the link's carrier has come or gone. A reset shows in it.
    #[track_caller]
    pub fn carrier_changes(&self, name: &str) -> u32 {
        self.sh(&format!("cat /sys/class/net/{name}/carrier_changes")).trim().parse().unwrap()
    }

    #[track_caller]
    pub fn assert_no_complaints(&self) {
        let status = self.ctl("status");
        assert_eq!([&status["faults"], &status["warnings"], &status["repairs"]], [&json!([]); 3]);
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let report = "set +e; journalctl -u 'causeway*' -u kubelet -n 40 -o cat; tail -n 20 /var/log/pods/*/*/*; timeout 20 dpctl status; timeout 20 dpctl stats; ip -d link";
            eprintln!("--- the gateway\n{}", self.try_sh(report).unwrap_or_else(|printed| printed));
        }
    }
}
