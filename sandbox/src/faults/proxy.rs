//! An HTTP proxy between one controller manager and the API server, which can drop, delay or refuse each request.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use http::header::{AUTHORIZATION, HOST, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::discovery::HiddenApis;
use super::watch::{WatchEnd, WatchFaults, relay};
use crate::error::ActionContext;
use crate::{Result, Sandbox, pki};

/// A request, as a rule sees it.
pub struct ProxiedRequest<'a> {
    /// Its method.
    pub method: &'a Method,
    /// Its path, without the query.
    pub path: &'a str,
    /// Its `User-Agent`.
    pub user_agent: &'a str,
    /// Its body.
    pub body: &'a str,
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
    kubeconfig: PathBuf,
    _task: JoinSet<()>,
}

struct ProxyState {
    /// The bearer token that the proxy exchanges for the controller manager's client certificate.
    own_token: String,
    manager: kube::Client,
    anonymous: kube::Client,
    rule: Mutex<Rule>,
    hidden: Mutex<HiddenApis>,
    rules_set: watch::Sender<()>,
    watch_faults: watch::Sender<WatchFaults>,
    in_flight: watch::Sender<usize>,
}

impl Proxy {
    /// Starts a proxy that forwards every request.
    pub async fn start(sandbox: &Sandbox) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.during("listen for a proxy")?;
        let address = listener.local_addr().during("listen for a proxy")?;
        let token = format!("{:x}", rand::random::<u128>());
        let kubeconfig = sandbox.dir().join(format!("proxy-{}.kubeconfig", address.port()));
        let server = json!({"server": format!("http://{address}")});
        pki::write(&kubeconfig, &pki::kubeconfig(server, json!({"token": token})))?;
        let mut config = sandbox.controller_manager().config();
        config.default_retry = false;
        let manager = kube::Client::try_from(config.clone()).during("build a client")?;
        config.auth_info = Default::default();
        let state = Arc::new(ProxyState {
            own_token: format!("Bearer {token}"),
            manager,
            anonymous: kube::Client::try_from(config).during("build a client")?,
            rule: Mutex::new(Box::new(|_| ProxyAction::Pass)),
            hidden: Mutex::default(),
            rules_set: watch::Sender::default(),
            watch_faults: watch::Sender::default(),
            in_flight: watch::Sender::default(),
        });
        let (mut task, shared) = (JoinSet::new(), state.clone());
        task.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (state, _) = (shared.clone(), socket.set_nodelay(true));
                let service = service_fn(move |request| state.clone().serve(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Ok(Self { state, kubeconfig, _task: task })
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

    /// Ends the rule, and lets watches flow again.
    pub fn heal(&self) {
        self.set_rule(|_| ProxyAction::Pass);
        self.state.watch_faults.send_modify(|watch_faults| watch_faults.held = None);
    }

    /// Waits until the API server has answered every request that was let through.
    pub async fn idle(&self) {
        let _ = self.state.in_flight.subscribe().wait_for(|count| *count == 0).await;
    }
}

impl ProxyState {
    /// Answers one request. An error closes the connection.
    async fn serve(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let user_agent = head.headers.get(USER_AGENT).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let (path, text) = (head.uri.path().to_owned(), str::from_utf8(&body).unwrap_or_default());
        let mut rules_set = self.rules_set.subscribe();
        let action =
            self.rule.lock()(&ProxiedRequest { method: &head.method, path: &path, user_agent, body: text });
        let closed = || Err(io::ErrorKind::ConnectionReset.into());
        match action {
            ProxyAction::Drop => return closed(),
            ProxyAction::Hang => return rules_set.changed().await.map_or(closed(), |()| closed()),
            ProxyAction::Refuse(code) => return Ok(failure(code)),
            ProxyAction::Pass | ProxyAction::LoseReply | ProxyAction::Misreport(_) => {}
        }
        let hidden = self.hidden.lock().clone();
        if hidden.refuses(&path) {
            return Ok(failure(404));
        }
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let watch_faults = self.watch_faults.subscribe();
        self.in_flight.send_modify(|count| *count += 1);
        // Spawned, so that a forwarded request completes even if its sender is killed.
        let answer = tokio::spawn(self.forward(Request::from_parts(head, body))).await??;
        match action {
            ProxyAction::LoseReply => closed(),
            ProxyAction::Misreport(code) => Ok(failure(code)),
            _ if is_watch && answer.status().is_success() => {
                Ok(answer.map(|body| relay(path, body, watch_faults)))
            }
            _ if path == "/apis" && answer.status().is_success() => {
                let whole = answer.into_body().collect_bytes().await.map_err(io::Error::other)?;
                Ok(Response::new(hidden.filter(&whole)?.into()))
            }
            _ => Ok(answer.map(Body::new)),
        }
    }

    async fn forward(
        self: Arc<Self>,
        mut request: Request<Bytes>,
    ) -> io::Result<Response<kube::client::Body>> {
        let headers = request.headers_mut();
        headers.remove(HOST);
        let is_own = headers.get(AUTHORIZATION).is_some_and(|it| *it == self.own_token);
        if is_own {
            headers.remove(AUTHORIZATION);
        }
        let answer = if is_own { &self.manager } else { &self.anonymous }.send(request.map(Into::into)).await;
        self.in_flight.send_modify(|count| *count -= 1);
        answer.map_err(io::Error::other)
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
