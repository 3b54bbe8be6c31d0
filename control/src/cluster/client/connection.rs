//! An HTTP client for one API server: TLS, the proxy and the token.
//!
//! It is put together from `kube`'s parts, because its ready-made client trusts only authorities that are self-signed,
//! cannot verify an IPv6 address, and sends a token file's newline.

use std::error::Error;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Request, Response, Uri, header};
use hyper_openssl::client::legacy::{HttpsLayer, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use kube::client::{AuthError, Body, ConfigExt};
use openssl::ssl::SslVerifyMode;
use openssl::x509::verify::X509VerifyFlags;
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceBuilder, ServiceExt};

use super::causes;
use crate::config::error::quoted;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Opens a stream to the server, with or without a proxy.
type Dialer = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

#[derive(Clone)]
pub(super) struct Connection {
    pub opened: Instant,
    client: kube::Client,
    /// Read for every request, since it is rotated.
    token_file: Option<String>,
    /// Stands in while the file cannot be read.
    token: Option<HeaderValue>,
}

impl Connection {
    /// Runs the credential plugin, if there is one, and contacts nobody. An error is the cause, in words.
    pub fn open(mut settings: kube::Config) -> Result<Self, String> {
        let (token_file, inline) = (settings.auth_info.token_file.take(), settings.auth_info.token.take());
        let from_file = token_file.as_ref().map(|path| {
            std::fs::read_to_string(path).map_err(|error| format!("the token file {path} cannot be read: {error}"))
        });
        let token = match (from_file, inline) {
            (None | Some(Err(_)), Some(inline)) => Some(bearer(inline.expose_secret())?),
            (from_file, _) => from_file.map(|text| bearer(&text?)).transpose()?,
        };
        let client = client(&settings).map_err(|error| match (plugin_fault(&*error), &settings.auth_info.exec) {
            (Some(fault), Some(exec)) => format!("`exec` {}: {fault}", quoted(exec.command.as_deref().unwrap_or(""))),
            (fault, _) => fault.unwrap_or_else(|| causes(&*error)),
        })?;
        Ok(Self { opened: Instant::now(), client, token_file, token })
    }

    pub async fn send(self, mut request: Request<Body>) -> kube::Result<Response<Body>> {
        let rotated = match &self.token_file {
            Some(path) => tokio::fs::read_to_string(path).await.ok().and_then(|text| bearer(&text).ok()),
            None => None,
        };
        request.headers_mut().extend(rotated.or(self.token).map(|token| (header::AUTHORIZATION, token)));
        self.client.send(request).await
    }
}

fn bearer(token: &str) -> Result<HeaderValue, String> {
    let token = token.trim();
    if token.is_empty() {
        return Err("the token is empty".into());
    }
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| "the token holds a line break or a control character")?;
    value.set_sensitive(true);
    Ok(value)
}

/// Without the brackets of an IPv6 address.
pub(super) fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn client(settings: &kube::Config) -> Result<kube::Client, BoxError> {
    let authorization = settings.auth_layer()?;
    let tls = tls(settings)?;
    let connector = ServiceBuilder::new().timeout(CONNECT_TIMEOUT).service(tls.layer(dialer(settings, &tls)?));
    let mut http = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    let service = ServiceBuilder::new()
        .layer(settings.base_uri_layer())
        .option_layer(authorization)
        .layer(settings.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http.pool_timer(TokioTimer::new()).build(BoxCloneSyncService::new(connector)));
    Ok(kube::Client::new(service, ""))
}

fn tls(settings: &kube::Config) -> Result<HttpsLayer, BoxError> {
    let mut context = settings.openssl_ssl_connector_builder()?;
    // Go trusts every certificate that it is given: an intermediate authority, or the server's own.
    context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    if settings.accept_invalid_certs {
        context.set_verify(SslVerifyMode::NONE);
    }
    let mut layer = HttpsLayer::with_connector(context)?;
    let (server, server_name) = (settings.cluster_url.clone(), settings.tls_server_name.clone());
    layer.set_callback(move |session, url| {
        let name = server_name.as_deref().filter(|_| url.authority() == server.authority()).unwrap_or(host(url));
        // Either would put the URL's host in the place of `name`.
        session.set_use_server_name_indication(false);
        session.set_verify_hostname(false);
        match name.parse::<IpAddr>() {
            Ok(address) => session.param_mut().set_ip(address),
            Err(_) => session.set_hostname(name).and_then(|()| session.param_mut().set_host(name)),
        }
    });
    Ok(layer)
}

fn dialer(settings: &kube::Config, tls: &HttpsLayer) -> Result<Dialer, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = settings.proxy_url.clone() else {
        return Ok(Dialer::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    let login = login.map(|(login, _)| login.split_once(':').unwrap_or((login, "")));
    let login = login.map(|(user, password)| (decoded(user), decoded(password)));
    if proxy.scheme_str() == Some("socks5") {
        let mut socks = SocksV5::new(proxy, tls.layer(tcp));
        if let Some((user, password)) = login {
            socks = socks.with_auth(user, password);
        }
        return Ok(Dialer::new(socks.map_err(|error| format!("`proxy-url`: {error}").into())));
    }
    let mut tunnel = Tunnel::new(proxy, tls.layer(tcp));
    if let Some((user, password)) = login {
        tunnel = tunnel.with_auth(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))).parse()?);
    }
    Ok(Dialer::new(tunnel.map_err(|error| format!("`proxy-url`: {}", causes(&error)).into())))
}

/// Why there are no credentials, if that is what `error` comes to. A plugin's output is left out: it may be the secret.
pub(super) fn plugin_fault(error: &(dyn Error + 'static)) -> Option<String> {
    let mut chain = std::iter::successors(Some(error), |&error| error.source());
    Some(match chain.find_map(|error| error.downcast_ref())? {
        AuthError::AuthExecStart(cause) => format!("the credential plugin cannot be run: {cause}"),
        AuthError::AuthExecRun { out, .. } => {
            let complaint = String::from_utf8_lossy(&out.stderr);
            let complaint: String = complaint.trim().lines().last().unwrap_or_default().chars().take(400).collect();
            format!("the credential plugin ended with {}, saying {complaint:?}", out.status)
        }
        AuthError::AuthExecParse(_) => "the credential plugin's output is not an ExecCredential".into(),
        other => causes(other),
    })
}
