//! Kubeconfigs against a real API server, with `kubectl` as the judge of which are right.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use causeway_lab::{ApiServer, DEADLINE, Dpd, Netns, Role, Topology, plan};
use causeway_tools::client::Client;
use serde_json::{Value, json};

/// Runs in the API server's folder. Every client certificate is for kube-proxy's user.
const MAKE_FILES: &str = r#"
set -e
me=/CN=system:kube-proxy
ec="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
# sign NAME SUBJECT AUTHORITY EXTENSION [DAYS]: with no extension, OpenSSL 3.0 makes a version 1 certificate.
sign() {
    echo "$4" >extension
    openssl req -new -key $1.key -subj $2 |
        openssl x509 -req -CA $3.crt -CAkey $3.key -days ${5:-2} ${4:+-extfile extension} -out $1.crt
}
for name in v1 middle below pinned expired; do openssl ecparam -name prime256v1 -genkey -noout -out $name.key; done
openssl genrsa -traditional -out rsa.key 2048
openssl ecparam -name secp521r1 -genkey -out p521.key
openssl genpkey -algorithm ed25519 -out ed.key
sign v1 $me ca ""
for name in rsa p521 ed; do sign $name $me ca extendedKeyUsage=clientAuth; done
sign expired $me ca extendedKeyUsage=clientAuth 0
sign middle /CN=middle ca basicConstraints=CA:TRUE
sign below /CN=below middle subjectAltName=DNS:below
sign pinned /CN=pinned ca subjectAltName=DNS:pinned
openssl req -x509 $ec -subj /CN=own -addext subjectAltName=DNS:own -keyout own.key -out own.crt
openssl pkey -in v1.key -aes128 -passout pass:hunter2 -out locked.key
cat rsa.crt rsa.key >both.pem
(echo "The lab's authorities"; cat own.crt ca.crt) | sed 's/$/\r/' >bundle.crt
cat >plugin <<'END'
#!/bin/sh
echo "{\"apiVersion\": \"client.authentication.k8s.io/v1\", \"kind\": \"ExecCredential\", \"status\": $STATUS}"
END
chmod +x plugin
"#;

struct Bench {
    api: ApiServer,
    net: Topology,
}

impl Bench {
    fn new() -> Self {
        let net = Topology::new();
        let mut api = ApiServer::start_in(&net.gateway, plan::GATEWAY_LAN.v4.into());
        net.gateway.sh(&format!("cd {}\n{MAKE_FILES}", api.dir().display()));
        fs::write(api.dir().join("token"), format!("{}\n", api.token(Role::NodeProxier))).unwrap();
        let by_name = ["own", "below", "pinned"].map(|name| format!("--tls-sni-cert-key={name}.crt,{name}.key:{name}"));
        api.restart_with(&["--client-ca-file=ca.crt", &by_name[0], &by_name[1], &by_name[2]]);
        Self { api, net }
    }

    fn text(&self, file: &str) -> String {
        fs::read_to_string(self.api.dir().join(file)).unwrap()
    }

    /// `cluster` overrides a right one. A `user` of null has the right token.
    fn kubeconfig(&self, cluster: Value, user: Value) -> String {
        let mut whole = json!({"server": "https://127.0.0.1:6443", "certificate-authority": "ca.crt"});
        whole.as_object_mut().unwrap().extend(cluster.as_object().cloned().unwrap_or_default());
        let user = if user.is_null() { json!({"token": self.api.token(Role::NodeProxier)}) } else { user };
        format!(
            "apiVersion: v1\nkind: Config\ncurrent-context: lab\n\
             contexts:\n- {{name: other, context: {{cluster: other, user: u}}}}\n\
             - {{name: lab, context: {{cluster: lab, user: u}}}}\n\
             clusters:\n- {{name: other, cluster: {{server: 'https://127.0.0.1:1'}}}}\n- {{name: lab, cluster: {whole}}}\n\
             users:\n- {{name: u, user: {user}}}\n"
        )
    }

    /// Whether `kubectl` can list Services with it, and a gateway that has not been started.
    fn install(&self, kubeconfig: &str) -> (bool, Dpd) {
        let path = self.api.dir().join("tried");
        fs::write(&path, kubeconfig).unwrap();
        let mut kubectl = self.net.gateway.command("kubectl");
        kubectl.arg("--kubeconfig").arg(&path).args(["--request-timeout=20s", "get", "--raw", "/api/v1/services"]);
        let mut config = Topology::config();
        config["kubeconfig"] = json!(path);
        (kubectl.output().unwrap().status.success(), Dpd::new(&self.net.gateway, &config))
    }

    /// Runs the gateway until it has listed everything, or else gives the first complaint in its log.
    fn run(&self, dpd: &mut Dpd) -> Result<(), String> {
        dpd.spawn();
        let (client, deadline) = (Client::new(&dpd.state_dir()), Instant::now() + DEADLINE);
        let outcome = loop {
            // The Services that an earlier case stored would make it ready.
            if client.status().is_ok_and(|status| status.sources[0].synced) {
                break Ok(());
            }
            if !dpd.is_running() || dpd.log().contains("watching ") || Instant::now() > deadline {
                break Err(dpd.log());
            }
            thread::sleep(Duration::from_millis(20));
        };
        if dpd.is_running() {
            dpd.kill();
        }
        outcome
    }
}

/// Whether `dpd --check` passes, and what it complains of.
fn check(dpd: &Dpd) -> (bool, String) {
    let output = dpd.command().arg("--check").output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
}

fn pair(name: &str) -> Value {
    json!({"client-certificate": format!("{name}.crt"), "client-key": format!("{name}.key")})
}

fn plugin(status: Value) -> Value {
    let env = json!([{"name": "STATUS", "value": status.to_string()}]);
    let version = "client.authentication.k8s.io/v1";
    json!({"exec": {"apiVersion": version, "command": "./plugin", "env": env, "interactiveMode": "IfAvailable"}})
}

/// A proxy that speaks HTTP and SOCKS 5, wants a password, and leads every client to the API server.
fn proxy(host: &Netns) -> SocketAddr {
    let listener = host.enter(|| TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, host) = (listener.local_addr().unwrap(), host.clone());
    let serve = |mut client: TcpStream, mut server: TcpStream| -> io::Result<()> {
        let mut reader = BufReader::new(client.try_clone()?);
        let has_password = if reader.fill_buf()?.first() == Some(&5) {
            let mut exchange = |answer: &[u8]| {
                let mut message = vec![0; 512];
                let length = reader.read(&mut message)?;
                client.write_all(answer).map(|()| message[..length].to_vec())
            };
            exchange(&[5, 2])?;
            let login = exchange(&[1, 0])?;
            exchange(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
            login == b"\x01\x02me\x03p@w"
        } else {
            let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            head.iter().any(|line| line.ends_with(&BASE64_STANDARD.encode("me:p@w")))
        };
        if has_password {
            let mut back = server.try_clone()?;
            thread::spawn(move || io::copy(&mut back, &mut client));
            io::copy(&mut reader, &mut server)?;
        }
        server.shutdown(Shutdown::Both)
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = host.enter(|| TcpStream::connect(("127.0.0.1", ApiServer::PORT))).unwrap();
            thread::spawn(move || serve(client, server));
        }
    });
    address
}

#[test]
fn what_kubectl_accepts_works() {
    let bench = Bench::new();
    let cluster = |cluster| bench.kubeconfig(cluster, Value::Null);
    let user = |user| bench.kubeconfig(Value::Null, user);
    let trusting = |file: &str, name: &str| cluster(json!({"certificate-authority": file, "tls-server-name": name}));
    let data = |file| BASE64_STANDARD.encode(bench.text(file));
    let (plain, token) = (user(Value::Null), bench.api.token(Role::NodeProxier));
    let proxy = proxy(&bench.net.gateway);
    let through = |scheme| {
        cluster(json!({"server": "https://kubernetes:1", "proxy-url": format!("{scheme}://me:p%40w@{proxy}")}))
    };
    let mut wrapped = data("ca.crt");
    wrapped.insert(76, '\n');
    let cases = [
        ("a token file that ends in a newline", user(json!({"tokenFile": "token"}))),
        ("a token file beside a stale token", user(json!({"tokenFile": "token", "token": "stale"}))),
        ("a version 1 client certificate", user(pair("v1"))),
        ("a P-521 key after its parameters", user(pair("p521"))),
        ("an Ed25519 key", user(pair("ed"))),
        (
            "a PKCS 1 key and its certificate in one file",
            user(json!({"client-certificate": "both.pem", "client-key": "both.pem"})),
        ),
        ("inline keys", user(json!({"client-certificate-data": data("v1.crt"), "client-key-data": data("v1.key")}))),
        ("empty keys", user(json!({"token": token, "client-certificate": "", "client-key-data": "", "as": ""}))),
        ("impersonation", user(json!({"token": bench.api.token(Role::Admin), "as": "system:kube-proxy"}))),
        ("a plugin's token", user(plugin(json!({"token": token, "expirationTimestamp": "2100-01-01T00:00:00Z"})))),
        (
            "a plugin's certificate",
            user(plugin(json!({"clientCertificateData": bench.text("v1.crt"), "clientKeyData": bench.text("v1.key")})))
                .replace(r"\\n", r"\\u000a"),
        ),
        ("the server's self-signed certificate", trusting("own.crt", "own")),
        ("the server's own certificate, signed by another", trusting("pinned.crt", "pinned")),
        ("an intermediate authority", trusting("middle.crt", "below")),
        ("a bundle with a comment and CRLF", trusting("bundle.crt", "kubernetes")),
        ("wrapped base64", cluster(json!({"certificate-authority": "", "certificate-authority-data": wrapped}))),
        ("no verification", cluster(json!({"certificate-authority": null, "insecure-skip-tls-verify": true}))),
        ("an IPv6 address", cluster(json!({"server": "https://[::1]:6443/"}))),
        ("`kubectl proxy`, with no scheme", cluster(json!({"server": "127.0.0.1:8001"}))),
        ("an HTTP proxy", through("http")),
        ("a SOCKS proxy", through("socks5")),
        ("a byte-order mark and CRLF", format!("\u{feff}{}", plain.replace('\n', "\r\n"))),
        ("an unfinished context beside the current one", plain.replace("cluster: other, ", "")),
        ("a repeated key", format!("current-context: other\n{plain}")),
    ];
    let mut failures = Vec::new();
    for (case, kubeconfig) in cases {
        let (accepted, mut dpd) = bench.install(&kubeconfig);
        let outcome = (accepted, check(&dpd), bench.run(&mut dpd));
        if outcome != (true, (true, String::new()), Ok(())) {
            failures.push(format!("{case}: {outcome:?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn check_and_the_log_name_what_is_wrong_with_a_kubeconfig() {
    let bench = Bench::new();
    let cluster = |cluster| bench.kubeconfig(cluster, Value::Null);
    let user = |user| bench.kubeconfig(Value::Null, user);
    let with_key = |key| user(json!({"client-certificate": "v1.crt", "client-key": key}));
    let running = |command, args| {
        let mut user = plugin(Value::Null);
        user["exec"]["command"] = json!(command);
        user["exec"]["args"] = args;
        bench.kubeconfig(Value::Null, user)
    };
    let cases = [
        (user(Value::Null).replace("context: lab", "context: gone"), "no context \"gone\""),
        (user(Value::Null).replace("name: u,", "name: v,"), "no user \"u\""),
        (user(json!({"tokenFile": "absent"})), "absent cannot be read"),
        (user(json!({"token": "hunter2\u{7}"})), "token holds"),
        (user(json!({"token": "hunter2"})), "answered 401"),
        (user(pair("expired")), "client certificate expired"),
        (with_key("rsa.key"), "not the key of"),
        (with_key("locked.key"), "needs a passphrase"),
        (running("absent-plugin", json!([])), "\"absent-plugin\": the credential plugin cannot be run"),
        (running("sh", json!(["-c", "echo hunter2; echo log in first >&2; exit 3"])), "log in first"),
        (cluster(json!({"certificate-authority": "token"})), "`certificate-authority` holds no"),
        (
            cluster(json!({"certificate-authority": "own.crt"})),
            "certificate is not trusted: unable to get local issuer",
        ),
        (cluster(json!({"tls-server-name": "elsewhere"})), "certificate is not trusted: hostname mismatch"),
        (cluster(json!({"server": "https://127.0.0.2:6443"})), "certificate is not trusted: IP address mismatch"),
        (cluster(json!({"proxy-url": "ftp://127.0.0.1:1"})), "`proxy-url`"),
    ];
    let mut failures = Vec::new();
    for (kubeconfig, cause) in cases {
        let (accepted, mut dpd) = bench.install(&kubeconfig);
        let ((passed, said), logged) = (check(&dpd), bench.run(&mut dpd).err().unwrap_or_default());
        if accepted || passed || [&said, &logged].iter().any(|text| !text.contains(cause) || text.contains("hunter2")) {
            failures.push(format!("{cause}: {:?}", (accepted, passed, said, logged)));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));

    // An outage must not hold up a reload or an upgrade, which both run the check first.
    let (passed, said) = check(&bench.install(&cluster(json!({"server": "https://127.0.0.1:1"}))).1);
    assert!(passed && said.contains("warning: the API server cannot be reached") && said.contains("refused"), "{said}");
}
