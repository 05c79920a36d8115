//! The `shoal.v1.Mesh` service and its clients. Nothing here is needed for safety.

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use shoal_proto::v1::{
    NudgeRequest, NudgeResponse,
    mesh_client::MeshClient,
    mesh_server::{Mesh, MeshServer},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc::UnboundedSender,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Endpoint, Server},
};

use crate::{
    MeshError, Revision,
    machine::Input,
    record::Snapshot,
    tls::{Credentials, Fingerprint, Pins, SERVER_NAME},
};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the sockets that strangers can make us hold.
const HANDSHAKES: usize = 64;

pub(crate) struct Peers {
    credentials: Credentials,
    pins: Arc<Pins>,
    clients: BTreeMap<Fingerprint, MeshClient<Channel>>,
}

impl Peers {
    /// Starts serving on the current runtime. Nobody is let in until `update` names them.
    pub fn serve(
        credentials: Credentials,
        listener: std::net::TcpListener,
        inputs: UnboundedSender<Input>,
    ) -> Result<Self, MeshError> {
        let pins = Arc::new(Pins::default());
        let config =
            credentials.server(pins.clone()).map_err(|error| MeshError::local("set up TLS", error))?;
        let acceptor = TlsAcceptor::from(Arc::new(config));
        let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
        let listener = listener.map_err(|error| MeshError::local("listen for peers", error))?;
        let sockets = stream::unfold(listener, async |listener| Some((accept(&listener).await, listener)));
        let handshakes = sockets.map(move |socket| timeout(TIMEOUT, acceptor.accept(socket)));
        let sessions = handshakes.buffer_unordered(HANDSHAKES).filter_map(|session| {
            std::future::ready(session.ok().and_then(Result::ok).map(Ok::<_, io::Error>))
        });
        let service = MeshServer::new(Service { pins: pins.clone(), inputs }).max_decoding_message_size(4096);
        let server = Server::builder().http2_keepalive_interval(Some(Duration::from_secs(30)));
        tokio::spawn(server.serve_with_incoming(service, sessions));
        Ok(Self { credentials, pins, clients: BTreeMap::new() })
    }

    /// Trusts, and calls, exactly the members in `snapshot`.
    pub fn update(&mut self, snapshot: &Snapshot) {
        let own = self.credentials.fingerprint();
        let others = snapshot.members().map(|(_, member)| member).filter(|member| member.fingerprint != own);
        let mut known = std::mem::take(&mut self.clients);
        for member in others {
            let pin = &member.fingerprint;
            let client = known.remove(pin).or_else(|| client(&self.credentials, member.address, pin.clone()));
            self.clients.extend(client.map(|client| (pin.clone(), client)));
        }
        self.pins.set(self.clients.keys().cloned().collect());
    }

    pub fn nudge(&self, revision: Revision) {
        for mut client in self.clients.values().cloned() {
            tokio::spawn(async move {
                if let Ok(Err(status)) =
                    timeout(TIMEOUT, client.nudge(NudgeRequest { revision: revision.0 })).await
                {
                    tracing::debug!(%status, "could not nudge a peer; it will learn from the Leases");
                }
            });
        }
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await.and_then(|(socket, _)| socket.set_nodelay(true).map(|()| socket)) {
            Ok(socket) => return socket,
            // Out of descriptors, most likely. Spinning would starve the renewals on this thread.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

fn client(credentials: &Credentials, address: SocketAddr, pin: Fingerprint) -> Option<MeshClient<Channel>> {
    let connector = TlsConnector::from(Arc::new(credentials.client(pin).ok()?));
    let name = ServerName::try_from(SERVER_NAME).ok()?;
    let connect = tower::service_fn(move |_| {
        let (connector, name) = (connector.clone(), name.clone());
        async move {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            connector.connect(name, socket).await.map(TokioIo::new)
        }
    });
    // The connector does the TLS, so tonic must not add its own.
    let endpoint = Endpoint::from_static("http://shoal-peer").connect_timeout(TIMEOUT);
    Some(MeshClient::new(endpoint.connect_with_connector_lazy(connect)))
}

struct Service {
    pins: Arc<Pins>,
    inputs: UnboundedSender<Input>,
}

#[tonic::async_trait]
impl Mesh for Service {
    async fn nudge(&self, request: Request<NudgeRequest>) -> Result<Response<NudgeResponse>, Status> {
        // A connection can outlive its caller's membership.
        let certificates = request.peer_certs().unwrap_or_default();
        if certificates.first().is_none_or(|certificate| self.pins.check(certificate).is_err()) {
            return Err(Status::permission_denied("the caller is not a member of this ring"));
        }
        let nudge = Input::Nudged(Revision(request.get_ref().revision));
        self.inputs.send(nudge).map_err(|_| Status::unavailable("this replica has left the ring"))?;
        Ok(Response::new(NudgeResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_pinned_certificates_are_accepted_in_either_direction() {
        let [server, member, stranger] = [(); 3].map(|()| Credentials::generate().unwrap());
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, pin) = (listener.local_addr().unwrap(), server.fingerprint());
        let (inputs, mut received) = tokio::sync::mpsc::unbounded_channel();
        let peers = Peers::serve(server, listener, inputs).unwrap();
        peers.pins.set([member.fingerprint()].into());
        let nudge =
            async |client: &mut MeshClient<Channel>, revision| client.nudge(NudgeRequest { revision }).await;

        assert!(nudge(&mut client(&stranger, address, pin.clone()).unwrap(), 1).await.is_err());
        assert!(nudge(&mut client(&member, address, stranger.fingerprint()).unwrap(), 2).await.is_err());
        let mut connected = client(&member, address, pin).unwrap();
        nudge(&mut connected, 3).await.unwrap();
        peers.pins.set([].into());
        assert_eq!(nudge(&mut connected, 4).await.unwrap_err().code(), tonic::Code::PermissionDenied);

        assert!(matches!(received.try_recv(), Ok(Input::Nudged(Revision(3)))));
        assert!(received.is_empty());
    }
}
