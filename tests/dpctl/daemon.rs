//! A stand-in for `dpd` that gives scripted replies on a control socket, and the means to run `dpctl` against it.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixListener;
use std::process::{Command, Output};
use std::sync::mpsc;
use std::thread;

use causeway_control::api::{Reply, Request, SOCKET_NAME};
use tempfile::TempDir;

pub const DPCTL: &str = env!("CARGO_BIN_EXE_dpctl");

pub struct Daemon {
    pub state_dir: TempDir,
    pub requests: mpsc::Receiver<Request>,
}

impl Daemon {
    /// Answers each request with what `script` gives. A stream of samples stays open until the client leaves.
    pub fn answering(mut script: impl FnMut(&Request) -> Vec<Reply> + Send + 'static) -> Self {
        let state_dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(state_dir.path().join(SOCKET_NAME)).unwrap();
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let line = BufReader::new(&stream).lines().next().unwrap().unwrap();
                let request = Request::decode(line.as_bytes()).unwrap();
                let (replies, stays_open) = (script(&request), matches!(request, Request::Samples(_)));
                let _ = sender.send(request);
                for reply in replies.into_iter().chain((!stays_open).then_some(Reply::End)) {
                    let _ = writeln!(stream, "{}", serde_json::to_string(&reply).unwrap());
                }
                let _ = stream.read(&mut [0]);
            }
        });
        Self { state_dir, requests }
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(DPCTL);
        command.current_dir(&self.state_dir).args(["--state-dir", "."]).args(arguments.split(' '));
        command
    }

    /// `dpctl` on a terminal of its own, with the terminal's screen as standard output.
    pub fn on_terminal(&self, arguments: &str) -> Command {
        let mut command = Command::new("script");
        command
            .arg("-qefc")
            .arg(format!("stty cols 80 rows 24; exec \"$DPCTL\" --state-dir . {arguments}"))
            .arg("/dev/null");
        command.current_dir(&self.state_dir).env("DPCTL", DPCTL).env("SHELL", "/bin/sh").env("TERM", "xterm");
        command.env_remove("NO_COLOR");
        command
    }

    /// The standard output of a call that must succeed.
    pub fn text(&self, arguments: &str) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn json(&self, arguments: &str) -> serde_json::Value {
        serde_json::from_str(&self.text(&format!("{arguments} -o json"))).unwrap()
    }
}

#[track_caller]
pub fn assert_fails(output: Output, status: i32, cause: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    assert!(message.contains(cause), "{message}");
    assert!(status == 2 || message.lines().count() == 1, "{message}");
}

/// Asserts that `text` has each of `lines`, however many spaces part their words.
#[track_caller]
pub fn assert_lines(text: &str, lines: &[&str]) {
    for wanted in lines {
        assert!(text.lines().any(|line| line.split_whitespace().eq(wanted.split(' '))), "no {wanted:?} in\n{text}");
    }
}
