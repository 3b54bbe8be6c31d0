//! A Debian guest with a stock kernel, under QEMU's software emulation. `scripts/guests.sh` builds what it boots.
//!
//! Commands reach it by a serial port and a shared folder, so no fault of its network locks a test out.

mod nic;

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::nic::{Model, Nic};
use crate::{Netns, Process, scratch_dir, wait_for};

/// How long a boot or a script may take. Emulation is some thirty times slower than the machine.
const PATIENCE: Duration = Duration::from_secs(400);
/// The tick is periodic, since on a busy machine an emulated CPU can be left with no one-shot timer for good. The other
/// options only save time under emulation.
const COMMAND_LINE: &str = "console=ttyS0 loglevel=5 systemd.show_status=error mitigations=off tsc=reliable \
                            cryptomgr.notests module_blacklist=cfg80211 nohz=off highres=off";
const PANIC: &str = "Kernel panic";
const KERNEL_COMPLAINTS: [&str; 5] = ["WARNING:", "BUG:", "Oops", PANIC, "NETDEV WATCHDOG"];

/// A stock kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Linux {
    /// Debian 12's.
    V6_1,
    /// Debian 13's.
    V6_12,
    /// The one in Debian 13's backports.
    Newest,
}

/// A running guest. What it writes to its disk is lost when it is dropped.
pub struct Guest {
    nics: Vec<Nic>,
    agent: UnixStream,
    _qemu: Process,
    dir: TempDir,
}

fn built(part: &str) -> PathBuf {
    let guests = std::env::var_os("CAUSEWAY_GUESTS").expect("scripts/test-vm builds the guests, and runs these tests");
    Path::new(&guests).join(part)
}

fn qemu(host: &Netns, linux: Linux, has_iommu: bool) -> Command {
    let (root, disk) = (built("qemu"), built("disk/disk.img"));
    let kernel = built(["linux-6.1", "linux-6.12", "linux-newest"][linux as usize]);
    let libraries = root.join("usr/lib/x86_64-linux-gnu");
    let mut command = host.command(libraries.join("ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(&libraries).arg(root.join("usr/bin/qemu-system-x86_64"));
    command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    command.arg("-L").arg(root.join("usr/share/qemu")).arg("-L").arg(root.join("usr/share/seabios"));
    if has_iommu {
        // It must come before the devices, and Debian's kernels use one that they find.
        command.args(["-device", "intel-iommu,intremap=on,caching-mode=on"]);
    }
    let machine = "-accel tcg,thread=multi -machine q35 -cpu Nehalem -smp 2 -m 2048 -nodefaults -display none \
                   -serial file:console -qmp unix:qmp,server=on,wait=off -device virtio-rng-pci \
                   -chardev socket,id=agent,path=agent,server=on -device virtio-serial-pci \
                   -device virtserialport,chardev=agent,name=agent \
                   -virtfs local,path=share,mount_tag=share,security_model=none";
    command.args(machine.split_whitespace()).args(["-append", COMMAND_LINE]);
    command.arg("-kernel").arg(kernel.join("vmlinuz")).arg("-initrd").arg(kernel.join("initrd"));
    for image in [disk, kernel.join("modules.img")] {
        command.arg("-drive").arg(format!("file={},format=raw,if=virtio,snapshot=on", image.display()));
    }
    command
}

impl Guest {
    /// Boots a router with these NICs. It sees each of the `folders` of this machine at the path beside it, read-only.
    #[track_caller]
    pub fn boot(linux: Linux, nics: Vec<Nic>, folders: &[(&Path, &str)]) -> Self {
        let (host, dir) = (Netns::new("hypervisor"), scratch_dir("guest"));
        fs::create_dir(dir.path().join("share")).expect("a scratch folder");
        fs::write(dir.path().join("share/agent.sh"), include_str!("agent.sh")).expect("a scratch file");
        let mut command = qemu(&host, linux, nics.iter().any(|nic| nic.model == Model::IgbBehindIommu));
        let mut setup = String::new();
        for (slot, nic) in nics.iter().enumerate() {
            command.arg("-device").arg(format!("pcie-root-port,id=slot{slot},chassis={slot}"));
            command.args(["-netdev", &nic.netdev(), "-device", &nic.device(slot)]);
            setup += &nic.setup(slot);
        }
        for (n, (folder, at)) in folders.iter().enumerate() {
            let path = folder.display();
            command.arg("-virtfs").arg(format!("local,path={path},mount_tag=f{n},security_model=none,readonly=on"));
            setup +=
                &format!("echo 'f{n} {at} 9p trans=virtio,msize=512000,cache=loose,ro,X-mount.mkdir' >>/etc/fstab\n");
        }
        command.current_dir(dir.path());
        let mut qemu = Process::spawn(command);
        let mut agent = None;
        qemu.wait_until("listens", |_| {
            UnixStream::connect(dir.path().join("agent")).map(|it| agent = Some(it)).is_ok()
        });
        let guest = Self { nics, agent: agent.expect("it has connected"), _qemu: qemu, dir };
        assert_eq!(guest.hear().expect("the guest boots"), "booted");

        for Nic { name, peer, .. } in &guest.nics {
            host.ip(&format!("link set {name} netns {}", peer.path()));
            peer.ip(&format!("link set {name} name eth0\nlink set eth0 up"));
        }
        guest.sh(&format!(
            "{setup}
            echo 'net.ipv4.ip_forward=1\nnet.ipv6.conf.all.forwarding=1' >/etc/sysctl.d/90-router.conf
            sysctl --quiet --load /etc/sysctl.d/90-router.conf
            mount --all
            udevadm settle
            udevadm control --reload
            udevadm trigger --action=add --subsystem-match=net --settle
            systemctl start systemd-networkd
            networkctl reload"
        ));
        guest.await_links();
        guest
    }

    #[track_caller]
    fn await_links(&self) {
        let links: String = self.nics.iter().map(|nic| format!(" --interface={}", nic.name)).collect();
        if !links.is_empty() {
            self.sh(&format!("/usr/lib/systemd/systemd-networkd-wait-online{links}"));
        }
    }

    /// The agent's next line.
    fn hear(&self) -> io::Result<String> {
        let (started, mut reader, mut line) = (Instant::now(), BufReader::new(&self.agent), String::new());
        self.agent.set_read_timeout(Some(Duration::from_secs(1)))?;
        loop {
            match reader.read_line(&mut line) {
                Err(_) if started.elapsed() < PATIENCE && !self.console().contains(PANIC) => {}
                read => return read.map(|_| line.trim_end().into()),
            }
        }
    }

    /// The folder that the guest sees as `/share`.
    pub fn share(&self) -> PathBuf {
        self.dir.path().join("share")
    }

    /// Runs a script with `bash -e`. Gives its output, or if it fails all that it printed.
    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        let file = |name: &str| self.share().join(name);
        let read = |name| String::from_utf8_lossy(&fs::read(file(name)).unwrap_or_default()).into_owned();
        let ask = || fs::write(file("script"), script).and_then(|()| writeln!(&self.agent)).and_then(|()| self.hear());
        match ask() {
            Ok(status) if status == "0" => Ok(read("output")),
            status => Err(format!("{status:?}\n{}{}", read("output"), read("errors"))),
        }
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        match self.try_sh(script) {
            Ok(output) => output,
            Err(printed) => panic!("in the guest, this failed:\n{script}\nwith {printed}"),
        }
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.share().join("file"), text).expect("a scratch file");
        self.sh(&format!("install -D -m 644 /share/file '{path}.draft'; mv '{path}.draft' '{path}'"));
    }

    /// Returns once the links are up again. Services may still be starting.
    #[track_caller]
    pub fn reboot(&self) {
        self.sh("systemctl reboot --no-block");
        assert_eq!(self.hear().expect("the guest boots again"), "booted");
        self.await_links();
    }

    #[track_caller]
    fn order(&self, command: &str) {
        let qmp = UnixStream::connect(self.dir.path().join("qmp")).expect("QEMU listens");
        let order = json!({"execute": "human-monitor-command", "arguments": {"command-line": command}});
        writeln!(&qmp, "{}{order}", json!({"execute": "qmp_capabilities"})).expect("QEMU reads");
        let messages = serde_json::Deserializer::from_reader(&qmp).into_iter::<Value>().map_while(Result::ok);
        let answer = messages.filter(|message| message.get("return").or(message.get("error")).is_some()).nth(1);
        assert_eq!(answer, Some(json!({"return": ""})), "{command}");
    }

    /// Pulls a NIC's cable out, or puts it back.
    #[track_caller]
    pub fn set_carrier(&self, nic: &str, is_on: bool) {
        self.order(&format!("set_link nic-{nic} {}", if is_on { "on" } else { "off" }));
        let is_seen = || self.sh(&format!("cat /sys/class/net/{nic}/carrier")).starts_with('1') == is_on;
        wait_for("the guest sees the cable", || is_seen().then_some(()));
    }

    /// Takes a NIC out of its slot, and plugs in a new one of its kind.
    #[track_caller]
    pub fn replace_nic(&self, name: &str) {
        let slot = self.nics.iter().position(|nic| nic.name == name).expect("a NIC of the guest");
        self.order(&format!("device_del nic-{name}"));
        self.sh(&format!("while [ -e /sys/class/net/{name} ]; do sleep 0.5; done; udevadm settle; sleep 2"));
        self.order(&format!("device_add {}", self.nics[slot].device(slot)));
        self.await_links();
    }

    fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join("console")).unwrap_or_default()).into_owned()
    }
}

/// A test fails if the guest's kernel complained during it.
impl Drop for Guest {
    fn drop(&mut self) {
        let console = self.console();
        if std::thread::panicking() {
            eprintln!("--- the guest's console\n{console}");
        } else {
            assert!(!KERNEL_COMPLAINTS.iter().any(|word| console.contains(word)), "the kernel complained:\n{console}");
        }
    }
}
