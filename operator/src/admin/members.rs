//! Calls the members of the ring. This replica answers its own calls without a connection.

use std::error::Error;
use std::time::Duration;

use futures::future::join_all;
use shoal_proto::v1::Unreachable;
use shoal_proto::v1::replica_client::ReplicaClient;
use shoal_proto::v1::replica_server::ReplicaServer;
use shoal_shard::{MemberView, RingView};
use tokio::time::timeout;
use tonic::body::Body;
use tonic::{Code, Response, Status};
use tower::ServiceExt;
use tower::util::BoxCloneService;

use super::replica_service::ReplicaService;
use super::{AdminService, MAX_RESPONSE_BYTES};

/// For calls that a member answers from memory.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(4);
/// For calls that need a search or a dry run.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(12);

pub type PeerClient = ReplicaClient<BoxCloneService<http::Request<Body>, http::Response<Body>, Status>>;

impl AdminService {
    pub(super) async fn ask<T, F>(
        &self,
        view: &RingView,
        member: &MemberView,
        limit: Duration,
        call: impl FnOnce(PeerClient) -> F,
    ) -> Result<T, Unreachable>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let reason = match self.client(view, member).map(|client| timeout(limit, call(client))) {
            None => "cannot set up TLS".to_owned(),
            Some(asked) => match asked.await {
                Ok(Ok(response)) => return Ok(response.into_inner()),
                Ok(Err(status)) if status.code() == Code::Unimplemented => {
                    "its version has no admin API".into()
                }
                Ok(Err(status)) => status.message().into(),
                Err(_) => format!("no answer from {} within {limit:?}", member.address),
            },
        };
        Err(Unreachable { identity: member.identity.to_string(), reason })
    }

    /// Asks all at once. The answers are in the members' order.
    pub(super) async fn ask_all<T, F>(
        &self,
        view: &RingView,
        limit: Duration,
        call: impl Fn(PeerClient) -> F,
    ) -> Vec<Result<T, Unreachable>>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        join_all(view.members.iter().map(|member| self.ask(view, member, limit, &call))).await
    }

    fn client(&self, view: &RingView, member: &MemberView) -> Option<PeerClient> {
        let service = if self.peering.is_self(member) {
            BoxCloneService::new(ServiceExt::<http::Request<Body>>::map_err(
                ReplicaServer::new(ReplicaService(self.clone())),
                |never| match never {},
            ))
        } else {
            let mut channels = self.channels.lock();
            channels.retain(|known, _| view.members.iter().any(|it| it.incarnation == *known));
            let channel =
                channels.get(&member.incarnation).cloned().or_else(|| self.peering.channel(member))?;
            channels.insert(member.incarnation, channel.clone());
            let address = member.address;
            BoxCloneService::new(channel.map_err(move |error| {
                Status::unavailable(format!("cannot reach {address}: {}", root_cause(&error)))
            }))
        };
        Some(ReplicaClient::new(service).max_decoding_message_size(MAX_RESPONSE_BYTES))
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
