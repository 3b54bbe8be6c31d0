//! Plain HTTP requests from inside a host.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use crate::{DEADLINE, Netns};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub body: String,
    head: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut fields = self.head.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_str(&self.body) {
            Ok(value) => value,
            Err(error) => panic!("{error} in {self:?}"),
        }
    }
}

pub fn get(host: &Netns, server: SocketAddr, path: &str) -> io::Result<Response> {
    request(host, server, "GET", path, None)
}

/// Sends one request. A body is given with its content type.
pub fn request(
    host: &Netns,
    server: SocketAddr,
    method: &str,
    path: &str,
    body: Option<(&str, &str)>,
) -> io::Result<Response> {
    let mut stream = host.enter(|| TcpStream::connect_timeout(&server, DEADLINE))?;
    stream.set_read_timeout(Some(DEADLINE))?;
    let rest = match body {
        Some((kind, text)) => format!("Content-Type: {kind}\r\nContent-Length: {}\r\n\r\n{text}", text.len()),
        None => "\r\n".to_owned(),
    };
    // HTTP/1.0 has no chunks, and ends the response by closing.
    stream.write_all(format!("{method} {path} HTTP/1.0\r\nHost: {server}\r\n{rest}").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    let parsed = text.split_once("\r\n\r\n").and_then(|(head, body)| {
        Some(Response { status: head.split(' ').nth(1)?.parse().ok()?, body: body.to_owned(), head: head.to_owned() })
    });
    parsed.ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
}

/// Whether a GET draws a 200.
pub fn is_ok(host: &Netns, server: SocketAddr, path: &str) -> bool {
    get(host, server, path).is_ok_and(|response| response.status == 200)
}
