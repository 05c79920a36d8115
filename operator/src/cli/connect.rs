//! Reaches a replica's admin API with nothing but a kubeconfig.
//!
//! Credentials go only to a replica that has proved to hold the certificate which its member Lease names.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use hyper_util::rt::TokioIo;
use kube::client::ConfigExt;
use rustls::ClientConfig;
use shoal_proto::v1::admin_client::AdminClient;
use shoal_proto::v1::diagnostics_client::DiagnosticsClient;
use shoal_proto::v1::{Key, LocateRequest};
use shoal_shard::{MemberView, RingView};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tonic::{Code, Status};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt, service_fn};

use super::{CommonArgs, tunnel};
use crate::admin::MAX_RESPONSE_BYTES;
use crate::cli::output::plain;
use crate::server::auth::ServerTls;

/// From outside a cluster, packets to a pod are mostly dropped, not refused.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than a replica takes to give up on a call.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// Between the attempts at one member and the next.
const STAGGER: Duration = Duration::from_millis(500);

type Channel = BoxCloneService<http::Request<Body>, http::Response<Body>, tonic::transport::Error>;

/// The services of one replica, over one connection.
pub struct Clients {
    pub admin: AdminClient<Channel>,
    pub diagnostics: DiagnosticsClient<Channel>,
}

/// A cluster, and a ring in it.
pub struct ClusterConnection {
    pub config: kube::Config,
    pub client: kube::Client,
    pub ring: RingView,
}

/// A connection to some replica, which is made anew after a call has failed. So a watch outlasts a replica, and a token.
pub struct AdminSession<'a> {
    flags: &'a CommonArgs,
    client: Option<Clients>,
}

impl<'a> AdminSession<'a> {
    pub async fn start(flags: &'a CommonArgs, cluster: &ClusterConnection) -> Result<Self> {
        Ok(Self { flags, client: Some(cluster.connect().await?) })
    }

    pub async fn call<T>(
        &mut self,
        call: impl AsyncFnOnce(&mut Clients) -> Result<tonic::Response<T>, Status>,
    ) -> Result<T> {
        let mut client = match self.client.take() {
            Some(client) => client,
            None => self.flags.open().await?.connect().await?,
        };
        let response = call(&mut client).await.map_err(failure)?;
        self.client = Some(client);
        Ok(response.into_inner())
    }
}

/// The kubeconfig's user.
struct UserCredentials {
    tls: ClientConfig,
    token: Option<HeaderValue>,
}

impl ClusterConnection {
    /// The name of the controller that `--controller` means, or an empty one for all. An operator's controller may be
    /// called what is an alias in shoal, so the ring's own names come first.
    pub fn controller(&self, flag: Option<&str>, aliases: &[(&str, &str)]) -> String {
        let wanted = flag.unwrap_or_default();
        let is_run = |name: &str| {
            self.ring.members.iter().flat_map(|it| &it.controllers).any(|it| it.as_str() == name)
        };
        let aliased = aliases.iter().find(|(alias, _)| *alias == wanted && !is_run(wanted));
        aliased.map_or(wanted, |(_, name)| name).to_owned()
    }

    /// The first member that answers, directly or through a port-forward.
    pub async fn connect(&self) -> Result<Clients> {
        let (ring, credentials) = (&self.ring.ring, &UserCredentials::of(&self.config).await?);
        ensure!(!self.ring.members.is_empty(), "ring {ring} has no running replica; start one");
        let mut members: Vec<_> = self.ring.members.iter().collect();
        members.sort_by_key(|it| !it.ready);
        let attempts = members.into_iter().zip(0..).map(async |(member, turn)| {
            sleep(STAGGER * turn).await;
            self.reach(member, credentials).await.with_context(|| member.identity.to_string())
        });
        let (mut attempts, mut faults) = (FuturesUnordered::from_iter(attempts), Vec::new());
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(client) => return Ok(client),
                Err(fault) => faults.push(plain(&format!("{fault:#}"))),
            }
        }
        bail!("cannot reach a replica of ring {ring}; {}", faults[..faults.len().min(3)].join("; "))
    }

    async fn reach(&self, member: &MemberView, credentials: &UserCredentials) -> Result<Clients> {
        let direct = async {
            let socket =
                timeout(DIAL_TIMEOUT, TcpStream::connect(member.address)).await.context("no answer")??;
            socket.set_nodelay(true)?;
            credentials.handshake(member, socket).await
        };
        let direct = match timeout(HANDSHAKE_TIMEOUT, direct).await.context("no answer").flatten() {
            Ok(client) => return Ok(client),
            Err(fault) => fault.root_cause().to_string(),
        };
        let tunnelled = async {
            credentials.handshake(member, tunnel::open(&self.client, &self.ring.ring, member).await?).await
        };
        let tunnelled = timeout(HANDSHAKE_TIMEOUT, tunnelled).await.context("no answer").flatten();
        tunnelled.map_err(|fault| anyhow!("at {}: {direct}, and by port-forward: {fault}", member.address))
    }
}

impl UserCredentials {
    async fn of(config: &kube::Config) -> Result<Self> {
        // To ignore it would be to act with more rights than were asked for.
        ensure!(
            config.auth_info.impersonate.is_none(),
            "replicas do not impersonate; use a kubeconfig without `as`"
        );
        let unusable = "cannot use the kubeconfig's credentials";
        let mut tls = config.rustls_client_config().context(unusable)?;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let Some(layer) = config.auth_layer().context(unusable)? else {
            return Ok(Self { tls, token: None });
        };
        // kube has no getter for the token, so this captures it from a request through kube's auth layer.
        let read = service_fn(|request: http::Request<String>| async move {
            Ok::<_, tower::BoxError>(http::Response::new(request.headers().get(AUTHORIZATION).cloned()))
        });
        let response = layer.layer(read).oneshot(http::Request::new(String::new())).await;
        Ok(Self { tls, token: response.map_err(|error| anyhow!("{unusable}: {error}"))?.into_body() })
    }

    async fn handshake(
        &self,
        member: &MemberView,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Clients> {
        let mut tls = self.tls.clone();
        member.pin(&mut tls);
        let handshake =
            TlsConnector::from(Arc::new(tls)).connect(ServerTls::PINNED_NAME.try_into()?, stream).await;
        let mut stream =
            Some(handshake.map_err(|error| match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => {
                    anyhow!("its certificate is not the one in its Lease")
                }
                _ => anyhow!("TLS fails: {error}"),
            })?);
        let once = service_fn(move |_| {
            std::future::ready(stream.take().map(TokioIo::new).ok_or("the connection broke"))
        });
        let endpoint = Endpoint::from_static("http://shoal-admin").timeout(CALL_TIMEOUT);
        let (channel, token) = (endpoint.connect_with_connector(once).await?, self.token.clone());
        let service = channel.map_request(move |mut request: http::Request<Body>| {
            request.headers_mut().extend(token.clone().map(|token| (AUTHORIZATION, token)));
            request
        });
        let channel = BoxCloneService::new(service);
        let mut client = Clients {
            admin: AdminClient::new(channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES),
            diagnostics: DiagnosticsClient::new(channel).max_decoding_message_size(MAX_RESPONSE_BYTES),
        };
        // A replica that refuses the user has been reached, and the next call says why.
        match client.admin.locate(LocateRequest { key: Some(Key::new("", "Namespace", "", "default")) }).await
        {
            Err(status) if std::error::Error::source(&status).is_some() => {
                bail!("it hung up; its version may have no admin API")
            }
            Err(status) if ![Code::Unauthenticated, Code::PermissionDenied].contains(&status.code()) => {
                Err(failure(status))
            }
            _ => Ok(client),
        }
    }
}

/// A replica's refusal, for people.
pub fn failure(status: Status) -> anyhow::Error {
    match status.code() {
        Code::Unimplemented => {
            anyhow!("the replica is of an older release, which lacks this call; upgrade the ring")
        }
        _ => anyhow!("{}", plain(status.message())),
    }
}
