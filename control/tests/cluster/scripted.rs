//! A server on loopback that hands the requests for one resource to the test, and has no objects of any other.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use causeway_lab::DEADLINE;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::gateway::{Gateway, Runtime};

pub struct Scripted {
    pub address: SocketAddr,
    requests: mpsc::Receiver<Request>,
    folder: TempDir,
}

/// Dropping it closes the connection.
pub struct Request {
    pub target: String,
    pub token: String,
    stream: TcpStream,
}

impl Scripted {
    pub fn start(resource: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, requests) = mpsc::channel();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let sender = sender.clone();
                thread::spawn(move || match Request::read(stream) {
                    Some(request) if request.target.contains(&format!("/{resource}")) => drop(sender.send(request)),
                    Some(request) if request.is_watch() => request.idle(),
                    Some(request) => request.page(&[], "1", ""),
                    None => {}
                });
            }
        });
        let server = Self { address, requests, folder: tempfile::tempdir().unwrap() };
        server.set_token("first");
        server
    }

    pub fn set_token(&self, token: &str) {
        fs::write(self.folder.path().join("token"), token).unwrap();
    }

    pub fn remove_token(&self) {
        fs::remove_file(self.folder.path().join("token")).unwrap();
    }

    fn keys(&self) -> String {
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", self.address)}}],
            "users": [{"name": "u", "user": {"tokenFile": "token"}}],
        });
        let path = self.folder.path().join("kubeconfig");
        fs::write(&path, kubeconfig.to_string()).unwrap();
        format!("kubeconfig: {path:?}")
    }

    pub fn config(&self) -> causeway_control::config::Config {
        crate::gateway::config(&self.keys())
    }

    pub fn gateway(&self) -> Gateway {
        Gateway::start(Runtime::start(), &self.keys())
    }

    #[track_caller]
    pub fn next(&self) -> Request {
        self.requests.recv_timeout(DEADLINE * 2).expect("a request")
    }

    #[track_caller]
    pub fn list(&self) -> Request {
        let request = self.next();
        assert!(!request.is_watch() && request.target.contains("limit="), "expected a list: {}", request.target);
        request
    }

    #[track_caller]
    pub fn watch_from(&self, version: &str) -> Request {
        let request = self.next();
        let from_version = request.target.split('&').any(|pair| pair == format!("resourceVersion={version}"));
        assert!(request.is_watch() && from_version, "expected a watch from {version}: {}", request.target);
        request
    }
}

impl Request {
    fn read(stream: TcpStream) -> Option<Self> {
        let head: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
        let token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "))?.to_owned();
        Some(Self { target: head.first()?.split(' ').nth(1)?.to_owned(), token, stream })
    }

    fn is_watch(&self) -> bool {
        self.target.contains("watch=true")
    }

    /// A client that has gone shows in what the test expects next.
    pub fn write(&mut self, text: &str) {
        let _ = self.stream.write_all(text.as_bytes());
    }

    fn idle(self) {
        let mut stream = self.accept().stream;
        while stream.write_all(b"\n").is_ok() {
            thread::sleep(std::time::Duration::from_secs(1));
        }
    }

    pub fn accept(mut self) -> Self {
        self.write("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n");
        self
    }

    /// Dropping it then breaks the answer off, where it would otherwise end it.
    pub fn accept_chunked(mut self) -> Self {
        self.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
        self
    }

    pub fn page(self, items: &[Value], version: &str, next: &str) {
        let page = json!({"metadata": {"resourceVersion": version, "continue": next}, "items": items});
        self.accept().write(&page.to_string());
    }

    /// `headers` are whole lines.
    pub fn refuse(mut self, code: u16, headers: &str) {
        let status = json!({"kind": "Status", "code": code, "message": "not\nnow"});
        self.write(&format!("HTTP/1.1 {code} No\r\nConnection: close\r\n{headers}\r\n{status}"));
    }

    pub fn event(&mut self, kind: &str, object: &Value) {
        self.write(&format!("{}\n", json!({"type": kind, "object": object})));
    }
}
