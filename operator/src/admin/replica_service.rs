//! `shoal.v1.Replica`: this replica's own part of an answer.

use futures::future::OptionFuture;
use shoal_actors::inspect;
use shoal_proto::v1::replica_server::Replica;
use shoal_proto::v1::*;
use tonic::{Request, Response, Status};
use tracing::info;

use super::{AdminService, explain, from_wire, keys, required};

pub struct ReplicaService(pub AdminService);

type RpcResult<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Replica for ReplicaService {
    async fn report_load(&self, _: Request<ReportLoadRequest>) -> RpcResult<ReportLoadResponse> {
        let load = self.0.runtime.key_counts().await;
        let load = Load {
            queued: load.queued as u64,
            running: load.running as u64,
            failing: load.failing as u64,
            reconciles: load.reconciles,
            waiting_for_kcm: self
                .0
                .runtime
                .membership()
                .is_some_and(|membership| membership.status().waiting_for_kcm),
        };
        Ok(ReportLoadResponse { load: Some(load) }.into())
    }

    async fn report_keys(&self, request: Request<ReportKeysRequest>) -> RpcResult<ReportKeysResponse> {
        let ReportKeysRequest { query, key } = request.into_inner();
        let query = keys::KeyQuery::new(&query.unwrap_or_default(), key.as_ref())?;
        // Only idle keys take a search, and `status` must not wait behind those.
        let is_search =
            query.filter.states.is_empty() || query.filter.states.contains(&inspect::KeyState::Idle);
        let _permit = OptionFuture::from(is_search.then(|| self.0.searches.acquire())).await;
        Ok(query.page(&self.0.runtime.keys(query.filter.clone()).await).into())
    }

    async fn examine(&self, request: Request<ExamineRequest>) -> RpcResult<ExamineResponse> {
        Ok(explain::examine(&self.0, required(request.into_inner().key)?).await?.into())
    }

    async fn trigger(&self, request: Request<TriggerRequest>) -> RpcResult<TriggerResponse> {
        let TriggerRequest { key, controller } = request.into_inner();
        let (key, only) = (from_wire(&required(key)?), Some(&*controller).filter(|it| !it.is_empty()));
        let controllers = self.0.runtime.reconcile(&key, only).await.into_iter().map(Into::into).collect();
        Ok(TriggerResponse { controllers }.into())
    }

    async fn set_drained(&self, request: Request<SetDrainedRequest>) -> RpcResult<SetDrainedResponse> {
        let membership =
            self.0.runtime.membership().ok_or_else(|| Status::unavailable("it is not in the ring"))?;
        let drained = request.get_ref().drained;
        info!("an operator has {} this replica", if drained { "drained" } else { "undrained" });
        membership.set_drained(drained);
        Ok(SetDrainedResponse {}.into())
    }
}
