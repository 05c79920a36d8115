//! `shoal.v1.Admin`. The auth layer has already allowed whatever arrives here.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use shoal_proto::v1::*;
use shoal_shard::{MemberView, Partition, RingView};
use tonic::{Request, Response, Status};

use super::keys::KeyQuery;
use super::members::{LONG_TIMEOUT, SHORT_TIMEOUT};
use super::{AdminService, explain, location, partition, required};

/// A stream is authorised only when it starts, so it must end.
pub(super) const MAX_WATCH_DURATION: Duration = Duration::from_secs(30 * 60);

type RpcResult<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl admin_server::Admin for AdminService {
    type WatchRingStream = BoxStream<'static, Result<WatchRingResponse, Status>>;

    async fn get_ring(&self, _: Request<GetRingRequest>) -> RpcResult<GetRingResponse> {
        let view = self.view()?;
        let (mut ring, mut unreachable) = (ring(&view), Vec::new());
        let loads = self.ask_all(&view, SHORT_TIMEOUT, |mut client| async move {
            client.report_load(ReportLoadRequest {}).await
        });
        for (member, response) in ring.members.iter_mut().zip(loads.await) {
            match response {
                Ok(response) => member.load = response.load,
                Err(missing) => unreachable.push(missing),
            }
        }
        Ok(GetRingResponse { ring: Some(ring), unreachable }.into())
    }

    async fn watch_ring(&self, _: Request<WatchRingRequest>) -> RpcResult<Self::WatchRingStream> {
        self.view()?;
        let changes = stream::unfold((self.clone(), None), |(admin, sent)| async move {
            loop {
                let changed = admin.peering.changed();
                let now = admin.view().ok().map(|view| ring(&view));
                if now.is_some() && now != sent {
                    return Some((Ok(WatchRingResponse { ring: now.clone() }), (admin, now)));
                }
                changed.await;
            }
        });
        Ok(changes.take_until(tokio::time::sleep(MAX_WATCH_DURATION)).boxed().into())
    }

    async fn locate(&self, request: Request<LocateRequest>) -> RpcResult<LocateResponse> {
        let key = required(request.into_inner().key)?;
        Ok(LocateResponse { location: Some(location(&self.view()?, &key)) }.into())
    }

    async fn list_keys(&self, request: Request<ListKeysRequest>) -> RpcResult<ListKeysResponse> {
        Ok(self.keys_page(&self.view()?, request.get_ref(), LONG_TIMEOUT).await?.into())
    }

    async fn describe_key(&self, request: Request<DescribeKeyRequest>) -> RpcResult<DescribeKeyResponse> {
        let (key, view) = (required(request.into_inner().key)?, self.view()?);
        let mut response =
            DescribeKeyResponse { location: Some(location(&view, &key)), ..Default::default() };
        if let Some(owner) = view.owner(partition(&key)).map(|it| it.member) {
            let request = ReportKeysRequest { query: None, key: Some(key) };
            match self
                .ask(
                    &view,
                    owner,
                    LONG_TIMEOUT,
                    |mut client| async move { client.report_keys(request).await },
                )
                .await
            {
                Ok(part) => response.controllers = part.keys,
                Err(missing) => response.unreachable.push(missing),
            }
            response.controllers.iter_mut().for_each(|it| it.owner = owner.identity.to_string());
        }
        Ok(response.into())
    }

    async fn explain(&self, request: Request<ExplainRequest>) -> RpcResult<ExplainResponse> {
        let key = required(request.into_inner().key)?;
        Ok(explain::walk(self, &self.view()?, key).await?.into())
    }

    async fn reconcile(&self, request: Request<ReconcileRequest>) -> RpcResult<ReconcileResponse> {
        let ReconcileRequest { key, controller } = request.into_inner();
        let (key, view) = (required(key)?, self.view()?);
        check_controller(&view, &controller)?;
        let owner = view.owner(partition(&key)).map(|it| it.member).ok_or_else(|| {
            Status::unavailable(format!("{key} has no owner just now; its next one reconciles it anyway"))
        })?;
        let request = TriggerRequest { key: Some(key.clone()), controller: controller.clone() };
        let asked =
            self.ask(&view, owner, LONG_TIMEOUT, |mut client| async move { client.trigger(request).await });
        let TriggerResponse { controllers } = asked.await.map_err(unavailable)?;
        match (&controllers[..], &*controller) {
            ([], "") => {
                Err(Status::not_found(format!("no controller reconciles {key}; check that it exists")))
            }
            ([], _) => Err(Status::not_found(format!("{controller} does not reconcile {key}"))),
            _ => Ok(ReconcileResponse { owner: owner.identity.to_string(), controllers }.into()),
        }
    }

    async fn drain(&self, request: Request<DrainRequest>) -> RpcResult<DrainResponse> {
        self.set_drained(&request.get_ref().identity, true).await.map(|()| DrainResponse {}.into())
    }

    async fn undrain(&self, request: Request<UndrainRequest>) -> RpcResult<UndrainResponse> {
        self.set_drained(&request.get_ref().identity, false).await.map(|()| UndrainResponse {}.into())
    }
}

impl AdminService {
    /// One page of the keys of those members that answer within `limit`.
    pub(super) async fn keys_page(
        &self,
        view: &RingView,
        request: &ListKeysRequest,
        limit: Duration,
    ) -> Result<ListKeysResponse, Status> {
        let query = KeyQuery::new(request, None)?;
        check_controller(view, &request.controller)?;
        let parts = self.ask_all(view, limit, |mut client| {
            let request = ReportKeysRequest { query: Some(request.clone()), key: None };
            async move { client.report_keys(request).await }
        });
        let owners: Vec<_> = view.members.iter().map(|it| it.identity.to_string()).collect();
        Ok(query.merge(owners.into_iter().zip(parts.await)))
    }

    async fn set_drained(&self, identity: &str, drained: bool) -> Result<(), Status> {
        let view = self.view()?;
        // A replica that has just restarted is a member twice.
        let (named, others): (Vec<_>, Vec<_>) =
            view.members.iter().partition(|it| it.identity.as_str() == identity);
        if drained && named.iter().any(|it| it.active) && !others.iter().any(|it| it.active && !it.drained) {
            let why =
                format!("no other replica can take the partitions of {identity}; start or undrain one first");
            return Err(Status::failed_precondition(why));
        }
        let known = Vec::from_iter(others.iter().map(|it| it.identity.as_str())).join(", ");
        let mut outcome =
            Err(Status::not_found(format!("the ring has no replica {identity:?}; it has {known}")));
        for member in named {
            let request = SetDrainedRequest { drained };
            let asked = self.ask(&view, member, SHORT_TIMEOUT, |mut client| async move {
                client.set_drained(request).await
            });
            outcome = outcome.or(asked.await.map(drop).map_err(unavailable));
        }
        outcome
    }
}

fn unavailable(Unreachable { identity, reason }: Unreachable) -> Status {
    Status::unavailable(format!("{identity} did not take the call: {reason}"))
}

/// Only what all members run is served.
fn served(view: &RingView) -> Vec<String> {
    let all: BTreeSet<_> = view.members.iter().flat_map(|it| &it.controllers).collect();
    let common = all.into_iter().filter(|name| view.members.iter().all(|it| it.controllers.contains(*name)));
    common.map(|name| name.as_str().to_owned()).collect()
}

fn check_controller(view: &RingView, name: &str) -> Result<(), Status> {
    let served = served(view);
    if name.is_empty() || served.iter().any(|it| it == name) {
        return Ok(());
    }
    Err(Status::invalid_argument(format!(
        "the ring runs no controller {name:?}; it runs {}",
        served.join(", ")
    )))
}

fn ring(view: &RingView) -> Ring {
    let numbers = |partitions: &[Partition]| partitions.iter().map(|it| it.index() as u32).collect();
    let member = |member: &MemberView| Member {
        identity: member.identity.to_string(),
        incarnation: member.incarnation.to_string(),
        address: member.address.to_string(),
        ready: member.ready,
        active: member.active,
        drained: member.drained,
        partitions: numbers(&member.partitions),
        load: None,
    };
    Ring {
        name: view.ring.name().into(),
        namespace: view.ring.namespace().into(),
        partitions: view.partitions as u32,
        members: view.members.iter().map(member).collect(),
        unowned: numbers(&view.unowned),
        controllers: served(view),
    }
}
