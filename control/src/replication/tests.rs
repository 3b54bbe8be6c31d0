//! A gateway's port, called by strangers and by a peer that has the key and is at fault.

use std::io::{Read, Write};
use std::net::TcpStream;

use causeway_dataplane::TablesBuilder;
use causeway_lab::{eventually, scratch_dir};

use super::wire::{Message, Stream};
use super::*;

fn key(text: &str) -> Result<Key, String> {
    let dir = scratch_dir("key");
    std::fs::write(dir.path().join("key"), text).unwrap();
    Key::read(&dir.path().join("key"))
}

fn gateway(key: &Key) -> (Replication, SocketAddr) {
    let any = "127.0.0.1:0".parse().unwrap();
    let tables = Arc::new(ArcSwap::from_pointee(TablesBuilder::new(Vec::new()).tables().clone()));
    let subjects =
        Subjects { table: FlowTable::on_heap(64).into(), tables, feed: Arc::default(), hearsay: mpsc::channel(1).0 };
    let it =
        Replication::start(&Identity { name: "a".into(), listens: any, advertises: any, key: key.clone() }, subjects)
            .unwrap();
    let address = it.listener.local_addr().unwrap();
    (it, address)
}

/// From a peer that listens here, and never answers.
fn hello(own: &TcpListener) -> Hello {
    Hello { name: "b".into(), address: own.local_addr().unwrap(), incarnation: 1 }
}

fn call(to: SocketAddr, key: &Key, own: &TcpListener) -> io::Result<Stream> {
    wire::secure(&key.context()?, TcpStream::connect(to)?, true, &hello(own)).map(|(stream, _)| stream)
}

#[test]
fn a_key_is_the_same_however_it_is_saved_and_a_short_one_is_refused() {
    let text = "k".repeat(32);
    assert!(key(&format!(" {text}\r\n")) == key(&text));
    assert!(key("secret\n").err().unwrap().contains("openssl rand"));
}

#[test]
fn a_stranger_is_told_nothing_and_bad_messages_end_a_call() {
    let (right, wrong) = (key(&"r".repeat(32)).unwrap(), key(&"w".repeat(32)).unwrap());
    let (gateway, address) = gateway(&right);
    let (own, mut refusals) = (TcpListener::bind("127.0.0.1:0").unwrap(), 0);
    let mut assert_refused = |what: &str| {
        refusals += 1;
        eventually(what, || gateway.status().refused == refusals);
    };
    assert!(call(address, &wrong, &own).is_err());
    assert_refused("another key");
    TcpStream::connect(address).unwrap().write_all(&Message::Whole.encode().repeat(9)).unwrap();
    assert_refused("no TLS");
    assert_eq!(gateway.status().peers, []);

    for bad in [&[0xff; 8][..], &[0, 0, 0, 1, 99]] {
        let mut stream = call(address, &right, &own).unwrap();
        stream.write_all(&Message::Alive.encode()).and_then(|()| stream.read_exact(&mut [0])).unwrap();
        stream.write_all(bad).and_then(|()| stream.write_all(&Message::Alive.encode())).ok();
        assert!(stream.read_exact(&mut [0]).is_err());
        assert_refused("a bad message");
    }
}

/// Keeps what is written.
struct Recorded(TcpStream, Vec<u8>);

impl Read for Recorded {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.0.read(to)
    }
}

impl Write for Recorded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.extend(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_message_or_a_whole_call_that_is_replayed_is_refused() {
    let key = key(&"r".repeat(32)).unwrap();
    let (gateway, address) = gateway(&key);
    let ssl = openssl::ssl::Ssl::new(&key.context().unwrap()).unwrap();
    let mut stream = ssl.connect(Recorded(TcpStream::connect(address).unwrap(), Vec::new())).ok().unwrap();
    let own = TcpListener::bind("127.0.0.1:0").unwrap();
    stream.write_all(&Message::Hello(hello(&own)).encode()).unwrap();
    Message::read(&mut stream).unwrap();
    let before = stream.get_ref().1.len();
    stream.write_all(&Message::Alive.encode()).and_then(|()| stream.read_exact(&mut [0])).unwrap();
    let Recorded(socket, recording) = stream.get_mut();
    socket.write_all(&recording[before..]).unwrap();
    eventually("the message is refused", || gateway.status().refused == 1);
    let mut replay = TcpStream::connect(address).unwrap();
    replay.write_all(recording).unwrap();
    eventually("the call is refused", || gateway.status().refused == 2);
}

#[test]
fn property_a_damaged_message_is_refused_or_leaves_a_table_that_finds_each_of_its_flows() {
    use std::time::Duration;

    use causeway_dataplane::spec::Protocol;
    use causeway_dataplane::{Flags, Phase, PortableFlow, PortableTie, Replicator, Tick, Tidings};

    let flow = |ends: [&str; 4], protocol, phase| {
        let [client, frontend, translated_client, backend] = ends.map(|end| end.parse().unwrap());
        let (neighbour, flags, sequences, [age, idle]) =
            (None, Flags::REPLIED, [7, 9], [9, 1].map(Duration::from_secs));
        let flow = PortableFlow {
            protocol,
            client,
            frontend,
            translated_client,
            backend,
            neighbour,
            phase,
            flags,
            sequences,
            age,
            idle,
        };
        Tidings { flow, is_taken: false }.into()
    };
    let samples = [
        Message::Flows(vec![flow(
            ["10.0.0.1:9", "10.0.0.2:80", "10.0.0.3:50000", "10.0.0.4:80"],
            Protocol::Tcp,
            Phase::Established,
        )]),
        Message::Flows(vec![flow(
            ["[fd00::1]:9", "[fd00::2]:53", "[fd00::1]:9", "[fd00::4]:53"],
            Protocol::Udp,
            Phase::Stream,
        )]),
        Message::Ties(vec![(u64::MAX / 3, 7, Duration::from_secs(5))]),
        Message::Roster(vec![Entry { at: 7, prefix: "10.0.0.0/8".parse().unwrap(), fact: Fact::Blocked(Some(9)) }]),
    ];
    let (table, builder, now) =
        (FlowTable::on_heap(64), TablesBuilder::new(Vec::new()), Tick::at(Duration::from_secs(999)));
    let (mut replicator, mut feed, lifetimes) =
        (Replicator::new(&table), Feed::default(), builder.tables().lifetimes());
    causeway_lab::damage::try_damaged(&samples.map(|it| it.encode().split_off(4)), |body| {
        match Message::read(&mut &[&(body.len() as u32).to_be_bytes(), body].concat()[..]) {
            Ok(Message::Flows(flows)) => flows
                .iter()
                .filter_map(|it| it.tidings())
                .for_each(|it| _ = replicator.merge(&table, &it, 1, now, lifetimes)),
            Ok(Message::Ties(ties)) => ties
                .into_iter()
                .for_each(|(key, fingerprint, age)| table.merge_tie(PortableTie { key, fingerprint, age }, now)),
            Ok(Message::Roster(entries)) => entries.iter().for_each(|entry| _ = feed.put(entry)),
            _ => return false,
        }
        table.visit(0..usize::MAX, now, lifetimes, |flow| {
            // A flow whose client has begun anew is found only by its replies.
            let ways = [(flow.client, flow.frontend), (flow.backend, flow.translated_client)];
            assert!(
                ways.into_iter().any(|(from, to)| table.find(flow.protocol, from, to, now) == Some(*flow)),
                "{flow:?}"
            );
            false
        });
        true
    });
}
