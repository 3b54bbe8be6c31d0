//! Child processes that end with the test, and whose logs are shown when it fails.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::wait::wait_up_to;
use crate::{DEADLINE, scratch_dir, wait_for};

const LOG_LINES_SHOWN: usize = 25;

type Order = (Command, Sender<io::Result<Child>>);

/// The parent-death signal follows the thread that forked, so one thread that never ends does all the forking.
static SPAWNER: LazyLock<Sender<Order>> = LazyLock::new(|| {
    let (sender, orders) = mpsc::channel::<Order>();
    thread::spawn(move || {
        for (mut command, reply) in orders {
            let _ = reply.send(command.spawn());
        }
    });
    sender
});

/// A program running in the background. Dropping it kills it.
pub struct Process {
    name: String,
    child: Child,
    dir: TempDir,
}

impl Process {
    /// Starts a command made by [`Netns::command`](crate::Netns::command), with both its outputs going to the log.
    #[track_caller]
    pub fn spawn(mut command: Command) -> Self {
        let name = Path::new(command.get_program()).file_name().expect("a program").to_string_lossy().into_owned();
        let dir = scratch_dir(&name);
        let log = fs::File::create(dir.path().join("log")).expect("a log file");
        command.stdout(log.try_clone().expect("a second descriptor")).stderr(log);
        let (reply, result) = mpsc::channel();
        SPAWNER.send((command, reply)).expect("the spawner lives");
        match result.recv().expect("the spawner replies") {
            Ok(child) => Self { name, child, dir },
            Err(error) => panic!("cannot start {name}: {error}; scripts/test installs what the lab needs"),
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.path().join("log")).unwrap_or_default()).into_owned()
    }

    /// Polls until `ready`, and panics at once if the process ends first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut ready: impl FnMut(&Self) -> bool) {
        // Starting a large program takes seconds of CPU, which a busy machine stretches.
        let ended = wait_up_to(4 * DEADLINE, &format!("{} {what}", self.name), || {
            if ready(self) { Some(None) } else { self.exit_status().map(Some) }
        });
        if let Some(status) = ended {
            panic!("{} ended ({status}) before it {what}", self.name);
        }
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        self.wait_until(&format!("logs {text:?}"), |process| process.log().contains(text));
    }

    /// Sends a signal such as `libc::SIGHUP`.
    #[track_caller]
    pub fn signal(&mut self, signal: i32) {
        // Once reaped, its id may be somebody else's.
        assert_eq!(self.exit_status(), None, "{} has already ended", self.name);
        kill(Pid::from_raw(self.id() as i32), Signal::try_from(signal).expect("a signal")).expect("a child of ours");
    }

    /// `None` while it runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("a child of ours")
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} ends", self.name), || self.exit_status())
    }

    /// Sends SIGTERM and waits for the end.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(libc::SIGTERM);
        self.wait()
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Prints the end of the log where the test harness captures it.
    pub fn show_log(&self) {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
        eprintln!("--- log of {} ({})\n{}", self.name, self.id(), tail.join("\n"));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            self.show_log();
        }
    }
}

/// Runs a command to its end and returns its standard output. Panics, with its standard error, if it fails.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    checked(&format!("{command:?}"), command.output())
}

#[track_caller]
pub(crate) fn checked(what: &str, output: io::Result<Output>) -> String {
    match output {
        Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into_owned(),
        Ok(output) => panic!("{what} failed ({}): {}", output.status, String::from_utf8_lossy(&output.stderr)),
        Err(error) => panic!("cannot run {what}: {error}; scripts/test installs what the lab needs"),
    }
}

/// The path of `dpd` or `dpctl`, as Cargo built it for the running test or benchmark.
#[track_caller]
pub fn built_program(name: &str) -> PathBuf {
    let running = std::env::current_exe().expect("the running program has a path");
    let found = running.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not beside {}: build it in the same profile", running.display()))
}
