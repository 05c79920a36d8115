//! `--grpc-bind`: one port for peers, for users over TLS, and for plaintext from this host.

use std::convert::Infallible;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::middleware::from_fn_with_state;
use rustls::ServerConfig;
use rustls::server::Acceptor;
use shoal_proto::v1::admin_server::{AdminServer, SERVICE_NAME};
use shoal_proto::v1::diagnostics_server::{self, DiagnosticsServer};
use shoal_proto::v1::replica_server::ReplicaServer;
use shoal_proto::v1::soft_state_server::SoftStateServer;
use shoal_shard::Peering;
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tonic::service::Routes;
use tonic::transport::server::Connected;
use tonic_health::ServingStatus;
use tonic_health::server::{HealthReporter, health_reporter};
use tonic_reflection::server::Builder as Reflection;

use super::auth_layer::{self, AuthState, ConnectionInfo, Transport};
use super::replica_service::ReplicaService;
use super::soft_state::{SoftStateService, watch_peers};
use super::{AdminService, MAX_REQUEST_BYTES};
use crate::server::auth::{DelegatedAuth, ServerTls};
use crate::server::{self, ConnectionPermit};

/// The first byte of a TLS handshake, which no HTTP request starts with.
const HANDSHAKE: u8 = 0x16;

/// The TLS settings and the routes for each kind of caller. The TLS server name tells them apart.
struct Listener {
    peers: (Arc<ServerConfig>, Router),
    users: (Arc<ServerConfig>, Router),
}

/// Serves, and watches the peers' soft state, until it fails.
pub async fn serve(
    listener: TcpListener,
    admin: AdminService,
    auth: Arc<DelegatedAuth>,
    tls: ServerTls,
) -> Result<Infallible> {
    let (reporter, health) = health_reporter();
    let reflection = || {
        Reflection::configure()
            .register_encoded_file_descriptor_set(shoal_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(SERVICE_NAME)
            .with_service_name(diagnostics_server::SERVICE_NAME)
            .with_service_name("grpc.health.v1.Health")
    };
    let users = Routes::new(AdminServer::new(admin.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(DiagnosticsServer::new(admin.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(health.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_REQUEST_BYTES))
        .into_axum_router()
        .merge(super::page::routes(admin.clone()))
        .fallback(auth_layer::unknown)
        .layer(from_fn_with_state(AuthState { auth, ring: admin.ring.clone() }, auth_layer::users));
    let replica =
        ReplicaServer::new(ReplicaService(admin.clone())).max_decoding_message_size(2 * MAX_REQUEST_BYTES);
    let soft_state = SoftStateServer::new(SoftStateService(admin.runtime.clone()))
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let peers = (admin.peering.routes().add_service(replica).add_service(soft_state).into_axum_router())
        .layer(from_fn_with_state(admin.peering.clone(), auth_layer::peers));

    let routers =
        Arc::new(Listener { peers: (admin.peering.server_config()?.into(), peers), users: (tls.0, users) });
    tokio::select! {
        biased;
        never = report_health(reporter, &admin) => Ok(never),
        never = watch_peers(&admin) => Ok(never),
        never = admin.count_problems() => Ok(never),
        failed = server::accept(listener, |socket, permit| routers.clone().serve_connection(socket, permit)) => Ok(failed?),
    }
}

/// `grpc.health.v1` says what `/readyz` says.
async fn report_health(reporter: HealthReporter, admin: &AdminService) -> Infallible {
    let mut last = None;
    loop {
        let ready = admin.runtime.is_ready();
        if last.replace(ready) != Some(ready) {
            let status = if ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            for service in ["", SERVICE_NAME, diagnostics_server::SERVICE_NAME] {
                reporter.set_service_status(service, status).await;
            }
        }
        tokio::time::sleep(Duration::from_millis(if ready { 1000 } else { 100 })).await;
    }
}

impl Listener {
    async fn serve_connection(
        self: Arc<Self>,
        socket: TcpStream,
        permit: ConnectionPermit,
    ) -> io::Result<()> {
        let mut first = [0];
        socket.peek(&mut first).await?;
        if first != [HANDSHAKE] {
            let transport = Transport::plain(socket.peer_addr()?.ip(), socket.local_addr()?.ip());
            server::http(socket, permit.clone(), self.users.1.clone(), ConnectionInfo { transport, permit })
                .await;
            return Ok(());
        }
        let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
        if start.client_hello().server_name() == Some(Peering::SERVER_NAME) {
            let stream = start.into_stream(self.peers.0.clone()).await?;
            permit.mark_peer();
            let caller = stream.connect_info();
            server::http(stream, permit, self.peers.1.clone(), caller).await;
        } else {
            let stream = start.into_stream(self.users.0.clone()).await?;
            let transport = Transport::Tls(ServerTls::chain(&stream));
            server::http(stream, permit.clone(), self.users.1.clone(), ConnectionInfo { transport, permit })
                .await;
        }
        Ok(())
    }
}
