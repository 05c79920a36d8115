//! The `shoal.v1.Mesh` service and its clients. Nothing here is needed for safety.

mod peering;
mod process_lock;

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

pub use self::peering::Peering;
use crate::ids::{Revision, RingError};
use crate::leases::LeaseSnapshot;
use crate::machine::Input;
use crate::tls::{Fingerprint, PeerCredentials, SERVER_NAME};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the sockets that strangers can make us hold.
const HANDSHAKES: usize = 64;

pub(crate) struct PeerClients {
    peering: Peering,
    clients: BTreeMap<Fingerprint, MeshClient<Channel>>,
}

impl PeerClients {
    /// Nobody is let in until `update` names them.
    pub fn new(peering: Peering, inputs: UnboundedSender<Input>) -> Self {
        peering.0.inputs.get_or_init(|| inputs);
        Self { peering, clients: BTreeMap::new() }
    }

    /// Starts serving on the current runtime, for a host that does not accept connections itself.
    pub fn serve(&self, listener: std::net::TcpListener) -> Result<(), RingError> {
        let acceptor = TlsAcceptor::from(Arc::new(self.peering.server_config()?));
        let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
        let listener = listener.map_err(|error| RingError::local("listen for peers", error))?;
        let sockets = stream::unfold(listener, async |listener| Some((accept(&listener).await, listener)));
        let handshakes = sockets.map(move |socket| timeout(TIMEOUT, acceptor.accept(socket)));
        let sessions = handshakes.buffer_unordered(HANDSHAKES).filter_map(|session| {
            std::future::ready(session.ok().and_then(Result::ok).map(Ok::<_, io::Error>))
        });
        let server = Server::builder().http2_keepalive_interval(Some(Duration::from_secs(30)));
        tokio::spawn(server.serve_with_incoming(service(self.peering.clone()), sessions));
        Ok(())
    }

    /// Trusts, and calls, exactly the members in `snapshot`.
    pub fn update(&mut self, snapshot: &LeaseSnapshot) {
        let shared = &self.peering.0;
        let own = shared.credentials.fingerprint();
        let others = snapshot.members().map(|(_, member)| member).filter(|member| member.fingerprint != own);
        let mut known = std::mem::take(&mut self.clients);
        for member in others {
            let pin = &member.fingerprint;
            let dial = || channel(&shared.credentials, member.address, pin.clone()).map(MeshClient::new);
            self.clients.extend(known.remove(pin).or_else(dial).map(|client| (pin.clone(), client)));
        }
        shared.pins.set(self.clients.keys().cloned().collect());
        shared.snapshot.send_replace(snapshot.clone());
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

pub(crate) fn channel(
    credentials: &PeerCredentials,
    address: SocketAddr,
    pin: Fingerprint,
) -> Option<Channel> {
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
    Some(endpoint.connect_with_connector_lazy(connect))
}

pub(crate) fn service(peering: Peering) -> MeshServer<NudgeService> {
    MeshServer::new(NudgeService(peering)).max_decoding_message_size(4096)
}

pub(crate) struct NudgeService(Peering);

#[tonic::async_trait]
impl Mesh for NudgeService {
    async fn nudge(&self, request: Request<NudgeRequest>) -> Result<Response<NudgeResponse>, Status> {
        // A connection can outlive its caller's membership.
        let certificates = request.peer_certs().unwrap_or_default();
        if certificates.first().is_none_or(|certificate| !self.0.is_peer(certificate)) {
            return Err(Status::permission_denied("the caller is not a member of this ring"));
        }
        let nudge = Input::Nudged(Revision(request.get_ref().revision));
        let sent = self.0.0.inputs.get().and_then(|inputs| inputs.send(nudge).ok());
        sent.ok_or_else(|| Status::unavailable("this replica is not in the ring"))?;
        Ok(Response::new(NudgeResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_pinned_certificates_are_accepted_in_either_direction() {
        let [member, stranger] = [(); 2].map(|()| PeerCredentials::generate().unwrap());
        let server = Peering::new().unwrap();
        let client = |caller, address, pin| channel(caller, address, pin).map(MeshClient::new);
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, pin) = (listener.local_addr().unwrap(), server.0.credentials.fingerprint());
        let (inputs, mut received) = tokio::sync::mpsc::unbounded_channel();
        PeerClients::new(server.clone(), inputs).serve(listener).unwrap();
        server.0.pins.set([member.fingerprint()].into());
        let nudge =
            async |client: &mut MeshClient<Channel>, revision| client.nudge(NudgeRequest { revision }).await;

        assert!(nudge(&mut client(&stranger, address, pin.clone()).unwrap(), 1).await.is_err());
        assert!(nudge(&mut client(&member, address, stranger.fingerprint()).unwrap(), 2).await.is_err());
        let mut connected = client(&member, address, pin).unwrap();
        nudge(&mut connected, 3).await.unwrap();
        server.0.pins.set([].into());
        assert_eq!(nudge(&mut connected, 4).await.unwrap_err().code(), tonic::Code::PermissionDenied);

        assert!(matches!(received.try_recv(), Ok(Input::Nudged(Revision(3)))));
        assert!(received.is_empty());
    }
}
