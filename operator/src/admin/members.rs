//! Puts a question to members of the ring. This replica answers its own without a connection.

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

use super::local::Local;
use super::{ANSWER_BYTES, Admin};

/// For what a member knows offhand.
pub const BRIEF: Duration = Duration::from_secs(4);
/// For what it must search or rehearse.
pub const THOROUGH: Duration = Duration::from_secs(12);

pub type Client = ReplicaClient<BoxCloneService<http::Request<Body>, http::Response<Body>, Status>>;

impl Admin {
    pub(super) async fn ask<T, F>(
        &self,
        view: &RingView,
        member: &MemberView,
        limit: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Unreachable>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let reason = match self.client(view, member).map(|client| timeout(limit, call(client))) {
            None => "cannot set up TLS".to_owned(),
            Some(asked) => match asked.await {
                Ok(Ok(answer)) => return Ok(answer.into_inner()),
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
        call: impl Fn(Client) -> F,
    ) -> Vec<Result<T, Unreachable>>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        join_all(view.members.iter().map(|member| self.ask(view, member, limit, &call))).await
    }

    fn client(&self, view: &RingView, member: &MemberView) -> Option<Client> {
        let service = if self.peering.is_self(member) {
            BoxCloneService::new(ServiceExt::<http::Request<Body>>::map_err(
                ReplicaServer::new(Local(self.clone())),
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
        Some(ReplicaClient::new(service).max_decoding_message_size(ANSWER_BYTES))
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
