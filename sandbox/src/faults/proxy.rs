//! An HTTP proxy between one controller manager and the API server, which can drop, delay or refuse each request.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use http::header::{AUTHORIZATION, HOST, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::discovery::HiddenApis;
use super::upstream::Upstream;
use super::watch::{WatchEnd, WatchFaults, relay};
use crate::error::ActionContext;
use crate::{Error, Result, Sandbox, pki, tls};

/// How many requests one HTTP/2 connection may have open. It is the default of kube-apiserver.
const MAX_STREAMS: u32 = 100;

/// A request, as a rule sees it.
pub struct ProxiedRequest<'a> {
    /// Its method.
    pub method: &'a Method,
    /// Its path, without the query.
    pub path: &'a str,
    /// Its query, which may be empty.
    pub query: &'a str,
    /// Its `User-Agent`.
    pub user_agent: &'a str,
    /// Its body.
    pub body: &'a str,
}

impl ProxiedRequest<'_> {
    /// Whether it creates, changes or deletes a Lease.
    pub fn writes_lease(&self) -> bool {
        self.method != Method::GET && self.path.starts_with("/apis/coordination.k8s.io/")
    }
}

/// What the proxy does with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProxyAction {
    /// It is forwarded, and the answer is returned.
    Pass,
    /// The connection closes before it reaches the API server.
    Drop,
    /// Nothing happens until the rule changes. Then it is dropped.
    Hang,
    /// It gets this status, and does not reach the API server.
    Refuse(u16),
    /// It is applied, and then the connection closes.
    LoseReply,
    /// It is applied, and gets this status all the same.
    Misreport(u16),
}

type Rule = Box<dyn FnMut(&ProxiedRequest) -> ProxyAction + Send>;

/// Serves on loopback until it is dropped.
pub struct Proxy {
    state: Arc<ProxyState>,
    addresses: Vec<SocketAddr>,
    kubeconfig: PathBuf,
    _tasks: JoinSet<()>,
}

struct ProxyState {
    /// The bearer token that the proxy exchanges for the controller manager's client certificate.
    own_token: String,
    rule: Mutex<Rule>,
    hidden: Mutex<HiddenApis>,
    /// For each address, the minor release that it reports in place of its server's.
    releases: Mutex<Vec<u16>>,
    rules_set: watch::Sender<()>,
    watch_faults: watch::Sender<WatchFaults>,
    in_flight: watch::Sender<usize>,
}

/// One connection of the controller manager, and the API server that it leads to.
struct ProxiedConnection {
    state: Arc<ProxyState>,
    /// Which of the proxy's addresses it came to.
    address: usize,
    manager: Upstream,
    anonymous: Upstream,
    /// Closes the connection, as a server that has gone would.
    server_lost: Notify,
}

impl Proxy {
    /// Starts a proxy that forwards every request. It serves plain HTTP, so its client uses HTTP/1.1.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        Self::listen(sandbox, &[sandbox.api_server_address()], None).await
    }

    /// The same over TLS, with HTTP/2 by ALPN, and with one address for each of these API servers.
    ///
    /// Over HTTP/2 an action that would close the connection resets only the request's stream.
    pub async fn start_tls(sandbox: &Sandbox, servers: &[SocketAddr]) -> Result<Self> {
        let acceptor = tls::api_server_acceptor(sandbox.dir()).during("load the API server's certificate")?;
        Self::listen(sandbox, servers, Some(acceptor)).await
    }

    async fn listen(sandbox: &Sandbox, servers: &[SocketAddr], tls: Option<TlsAcceptor>) -> Result<Self> {
        let token = format!("{:x}", rand::random::<u128>());
        let state = Arc::new(ProxyState {
            own_token: format!("Bearer {token}"),
            rule: Mutex::new(Box::new(|_| ProxyAction::Pass)),
            hidden: Mutex::default(),
            releases: Mutex::default(),
            rules_set: watch::Sender::default(),
            watch_faults: watch::Sender::default(),
            in_flight: watch::Sender::default(),
        });
        let (mut tasks, mut addresses) = (JoinSet::new(), Vec::new());
        for (address, server) in servers.iter().enumerate() {
            let listener = TcpListener::bind("127.0.0.1:0").await.during("listen for a proxy")?;
            addresses.push(listener.local_addr().during("listen for a proxy")?);
            let mut config = sandbox.controller_manager().config_at(*server);
            let upstream = |config: &kube::Config| match tls {
                Some(_) => Upstream::http2(config, *server),
                None => Upstream::http1(config),
            };
            let manager = upstream(&config)?;
            config.auth_info = Default::default();
            let anonymous = upstream(&config)?;
            let (state, tls) = (state.clone(), tls.clone());
            tasks.spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    let (manager, anonymous) = (manager.clone(), anonymous.clone());
                    let connection = ProxiedConnection {
                        state: state.clone(),
                        address,
                        manager,
                        anonymous,
                        server_lost: Notify::new(),
                    };
                    tokio::spawn(Arc::new(connection).run(socket, tls.clone()));
                }
            });
        }
        let first = addresses.first().ok_or_else(|| Error::Misuse("a proxy needs an API server".into()))?;
        let server = match tls {
            Some(_) => {
                json!({"server": format!("https://{first}"), "certificate-authority": sandbox.ca_file()})
            }
            None => json!({"server": format!("http://{first}")}),
        };
        let kubeconfig = sandbox.dir().join(format!("proxy-{}.kubeconfig", first.port()));
        pki::write(&kubeconfig, &pki::kubeconfig(server, json!({"token": token})))?;
        Ok(Self { state, addresses, kubeconfig, _tasks: tasks })
    }

    /// Where it listens, for each API server. The kubeconfig names the first.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// A kubeconfig that leads through here, as `system:kube-controller-manager`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Sets the function that decides what happens to each later request.
    pub fn set_rule(&self, rule: impl FnMut(&ProxiedRequest) -> ProxyAction + Send + 'static) {
        *self.state.rule.lock() = Box::new(rule);
        self.state.rules_set.send_replace(());
    }

    /// Holds back the events of the watches whose path ends with `end`, which may be empty.
    pub fn hold_watches(&self, end: &str) {
        self.state.watch_faults.send_modify(|watch_faults| watch_faults.held = Some(end.into()));
    }

    /// Limits each watch whose path ends with `end` to that rate. Lists are not limited.
    pub fn limit_watches(&self, end: &str, bytes_per_second: u32) {
        self.state
            .watch_faults
            .send_modify(|watch_faults| watch_faults.limited = Some((end.into(), bytes_per_second)));
    }

    /// Ends the watches that are open. What they held back is lost.
    pub fn cut_watches(&self, cut: WatchEnd) {
        self.state
            .watch_faults
            .send_modify(|watch_faults| watch_faults.cuts = (watch_faults.cuts.0 + 1, Some(cut)));
    }

    /// Answers as an API server that has yet to load some of its APIs, whatever the rule. `HiddenApis::default()`
    /// hides none.
    pub fn hide(&self, hidden: HiddenApis) {
        *self.state.hidden.lock() = hidden;
    }

    /// Makes `/version` report Kubernetes `1.MINOR`, with one of `minors` for each of its [addresses](Self::addresses).
    pub fn report_versions(&self, minors: &[u16]) {
        *self.state.releases.lock() = minors.into();
    }

    /// Ends the rule, and lets watches flow again.
    pub fn heal(&self) {
        self.set_rule(|_| ProxyAction::Pass);
        self.state
            .watch_faults
            .send_modify(|watch_faults| (watch_faults.held, watch_faults.limited) = (None, None));
    }

    /// Waits until the API server has answered every request that was let through.
    pub async fn idle(&self) {
        let _ = self.state.in_flight.subscribe().wait_for(|count| *count == 0).await;
    }
}

impl ProxiedConnection {
    async fn run(self: Arc<Self>, socket: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<()> {
        socket.set_nodelay(true)?;
        match tls {
            Some(tls) => self.serve_all(tls.accept(socket).await?).await,
            None => self.serve_all(socket).await,
        }
    }

    async fn serve_all(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<()> {
        let (mut builder, shared) = (auto::Builder::new(TokioExecutor::new()), self.clone());
        // Injected faults reset many streams, which hyper would otherwise answer by closing the connection.
        builder.http2().max_concurrent_streams(MAX_STREAMS).max_local_error_reset_streams(None);
        let service = service_fn(move |request| shared.clone().serve(request));
        tokio::select! {
            served = builder.serve_connection(TokioIo::new(stream), service) => served.map_err(io::Error::other),
            () = self.server_lost.notified() => Ok(()),
        }
    }

    /// Answers one request. An error closes the connection, or over HTTP/2 the stream.
    async fn serve(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let user_agent = head.headers.get(USER_AGENT).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let (path, text) = (head.uri.path().to_owned(), str::from_utf8(&body).unwrap_or_default());
        let (state, query) = (self.state.clone(), head.uri.query().unwrap_or_default());
        let mut rules_set = state.rules_set.subscribe();
        let action = state.rule.lock()(&ProxiedRequest {
            method: &head.method,
            path: &path,
            query,
            user_agent,
            body: text,
        });
        let closed = || Err(io::ErrorKind::ConnectionReset.into());
        match action {
            ProxyAction::Drop => return closed(),
            ProxyAction::Hang => return rules_set.changed().await.map_or(closed(), |()| closed()),
            ProxyAction::Refuse(code) => return Ok(failure(code)),
            ProxyAction::Pass | ProxyAction::LoseReply | ProxyAction::Misreport(_) => {}
        }
        let hidden = state.hidden.lock().clone();
        if hidden.refuses(&path) {
            return Ok(failure(404));
        }
        if let Some(minor) = state.releases.lock().get(self.address).filter(|_| path == "/version") {
            let version =
                json!({"major": "1", "minor": minor.to_string(), "gitVersion": format!("v1.{minor}.9")});
            return Ok(Response::new(version.to_string().into()));
        }
        let is_watch = query.contains("watch=true");
        let watch_faults = state.watch_faults.subscribe();
        state.in_flight.send_modify(|count| *count += 1);
        // Spawned, so that a forwarded request completes even if its sender is killed.
        let answer = tokio::spawn(self.forward(Request::from_parts(head, body))).await??;
        match action {
            ProxyAction::LoseReply => closed(),
            ProxyAction::Misreport(code) => Ok(failure(code)),
            _ if is_watch && answer.status().is_success() => Ok(relay(path, answer, watch_faults)),
            _ if path == "/apis" && !hidden.is_empty() && answer.status().is_success() => {
                let whole = answer.into_body().collect().await.map_err(io::Error::other)?.to_bytes();
                Ok(Response::new(hidden.filter(&whole)?.into()))
            }
            _ => Ok(answer),
        }
    }

    async fn forward(self: Arc<Self>, mut request: Request<Bytes>) -> io::Result<Response<Body>> {
        let headers = request.headers_mut();
        headers.remove(HOST);
        let is_own = headers.get(AUTHORIZATION).is_some_and(|it| *it == self.state.own_token);
        if is_own {
            headers.remove(AUTHORIZATION);
        }
        let answer = if is_own { &self.manager } else { &self.anonymous }.send(request).await;
        self.state.in_flight.send_modify(|count| *count -= 1);
        answer.inspect_err(|_| self.server_lost.notify_one())
    }
}

fn failure(code: u16) -> Response<Body> {
    let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected"});
    let mut response = Response::new(Body::from(status.to_string()));
    *response.status_mut() = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    if code == 429 {
        response.headers_mut().insert(RETRY_AFTER, 1.into());
    }
    response
}
