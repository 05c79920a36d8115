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

use crate::access::{Access, Action, Chain, Refusal, Tls, anonymous};
use crate::server::{self, Seat};

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    access: Arc<Access>,
    tls: Tls,
) -> std::io::Result<Infallible> {
    info!(address = %listener.local_addr()?, "serving probes and metrics over HTTPS");
    let (routes, acceptor) = (routes.layer(from_fn_with_state(access, guard)), TlsAcceptor::from(tls.0));
    let handle = |socket, seat: Seat| {
        let (handshake, routes) = (acceptor.accept(socket), routes.clone());
        async move {
            if let Ok(stream) = handshake.await {
                let context = (Tls::chain(&stream), seat.clone());
                server::http(stream, seat, routes, context).await;
            }
        }
    };
    server::accept(listener, handle).await
}

async fn guard(
    State(access): State<Arc<Access>>,
    Extension((chain, seat)): Extension<(Chain, Seat)>,
    request: Request,
    next: Next,
) -> Response {
    let (path, headers) = (request.uri().path(), request.headers());
    // A probe of an open path must not depend on the API server, whatever credentials come with it.
    if !access.flags.always_allows(path) {
        let checked: Result<(), Refusal> = async {
            let user = access.identify(&chain, headers).await?.unwrap_or_else(anonymous);
            access.permit(&user, &Action::Get(path)).await
        }
        .await;
        match checked {
            Ok(()) => seat.know(),
            Err(refusal) => return refusal.into_http().into_response(),
        }
    }
    next.run(request).await
}
