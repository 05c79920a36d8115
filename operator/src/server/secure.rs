//! `--secure-port`: the probes and metrics as kube-controller-manager serves them.

use std::convert::Infallible;
use std::net::TcpListener;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Extension, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use tokio_rustls::TlsAcceptor;
use tracing::info;

use crate::server::auth::{AccessRequest, AuthError, CertificateChain, DelegatedAuth, ServerTls, anonymous};
use crate::server::{self, ConnectionPermit};

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    auth: Arc<DelegatedAuth>,
    tls: ServerTls,
) -> std::io::Result<Infallible> {
    info!(address = %listener.local_addr()?, "serving probes and metrics over HTTPS");
    let (routes, acceptor) = (routes.layer(from_fn_with_state(auth, guard)), TlsAcceptor::from(tls.0));
    let handle = |socket, permit: ConnectionPermit| {
        let (handshake, routes) = (acceptor.accept(socket), routes.clone());
        async move {
            if let Ok(stream) = handshake.await {
                let context = (ServerTls::chain(&stream), permit.clone());
                server::http(stream, permit, routes, context).await;
            }
        }
    };
    server::accept(listener, handle).await
}

async fn guard(
    State(auth): State<Arc<DelegatedAuth>>,
    Extension((chain, permit)): Extension<(CertificateChain, ConnectionPermit)>,
    request: Request,
    next: Next,
) -> Response {
    let (path, headers) = (request.uri().path(), request.headers());
    // A probe of an open path must not depend on the API server, whatever credentials come with it.
    if !auth.flags.always_allows(path) {
        let checked: Result<(), AuthError> = async {
            let user = auth.authenticate(&chain, headers).await?.unwrap_or_else(anonymous);
            auth.authorize(&user, &AccessRequest::Get(path)).await
        }
        .await;
        match checked {
            Ok(()) => permit.mark_authorized(),
            Err(error) => return error.into_http().into_response(),
        }
    }
    next.run(request).await
}
