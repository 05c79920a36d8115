//! Checks, before the replica joins, that it reaches the API server and may do its work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde::de::DeserializeOwned;
use serde_json::json;
use shoal_connection::Refusals;
use tokio::time::sleep;
use tracing::{info, warn};

use super::rules::Rules;
use super::{RuntimeError, Site};
use crate::api::{Api, Failure, Request, RequestError};
use crate::backoff::Backoff;
use crate::cache::Feed;
use crate::setup::Permission;
use crate::{Namespace, Resource};

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
const REMINDER: Duration = Duration::from_secs(30);

/// Waits out an unreachable API server.
pub(super) async fn reach(api: &Api) -> Result<(), RuntimeError> {
    check(api, &[], &[]).await
}

/// The same, and checks permissions. It fails on what no retry would mend.
pub(super) async fn check(api: &Api, feeds: &[Arc<Feed>], sites: &[Arc<Site>]) -> Result<(), RuntimeError> {
    let (mut failures, mut refusals) = (0_u32, Refusals::default());
    let mut reported: Option<Instant> = None;
    loop {
        let error = match check_once(api, feeds, sites).await {
            Ok(()) => break,
            Err(error) => error,
        };
        match &error {
            RuntimeError::Refused(cause)
                if cause.message().contains("certificate") && cause.may_have_applied() =>
            {
                return Err(RuntimeError::Untrusted {
                    host: api.host().into(),
                    cause: cause.message().into(),
                });
            }
            RuntimeError::Refused(cause) if cause.may_have_applied() || cause.is(Failure::Throttled) => {
                refusals = Refusals::default();
                if reported.is_none_or(|at| at.elapsed() > REMINDER) {
                    warn!(
                        server = api.host(),
                        cause = cause.message(),
                        "cannot reach the API server; retrying"
                    );
                    reported = Some(Instant::now());
                }
            }
            _ if refusals.persist(Instant::now()) => return Err(error),
            _ => refusals.note(Instant::now()),
        }
        failures = failures.saturating_add(1);
        sleep(RETRY.jittered(failures)).await;
    }
    if reported.is_some() {
        info!(server = api.host(), "reached the API server");
    }
    Ok(())
}

async fn check_once(api: &Api, feeds: &[Arc<Feed>], sites: &[Arc<Site>]) -> Result<(), RuntimeError> {
    api.call(&Request::path("/version")).await?;
    let reads: Vec<_> = feeds
        .iter()
        .flat_map(|feed| {
            ["list", "watch"].map(|verb| Permission {
                verb,
                resource: feed.resource.clone(),
                subresource: "",
            })
        })
        .collect();
    let mut missing = denied(&reads, None, api).await?;
    if !missing.is_empty() {
        missing.sort();
        let cure = "bind a ClusterRole with these verbs to the kubeconfig's user";
        return Err(RuntimeError::MissingPermissions { missing, cure });
    }
    let lacks = async |site: &Arc<Site>| {
        let missing = denied(&site.setup.permissions, Some(site), api).await?;
        // A release that lacks a controller's resource lacks its role too, and an upgrade brings both.
        Ok::<_, RequestError>(if missing.is_empty() || can_run(site, api).await? {
            missing
        } else {
            Vec::new()
        })
    };
    let missing: Vec<_> = stream::iter(sites).map(lacks).buffered(4).try_concat().await?;
    let cure = if sites.iter().any(|site| site.channel.credentials.is_some()) {
        "grant these verbs to each controller's ServiceAccount in kube-system"
    } else {
        "pass --use-service-account-credentials, or bind a ClusterRole with these verbs to the kubeconfig's user"
    };
    if missing.is_empty() { Ok(()) } else { Err(RuntimeError::MissingPermissions { missing, cure }) }
}

/// Whether the API server serves all that a controller needs.
async fn can_run(site: &Site, api: &Api) -> Result<bool, RequestError> {
    for feed in site.setup.essential() {
        match api
            .call(&Request::list(&feed.resource, &Namespace::default()).metadata_only().page(1, ""))
            .await
        {
            Err(error) if error.is(Failure::NotServed) => return Ok(false),
            answer => drop(answer?),
        }
    }
    Ok(true)
}

/// Names the permissions that are denied to a controller, or else to the process.
async fn denied(
    permissions: &[Permission],
    site: Option<&Site>,
    api: &Api,
) -> Result<Vec<String>, RequestError> {
    if permissions.is_empty() {
        return Ok(Vec::new());
    }
    let rules = match ask(Rules::request(), site, api).await {
        Err(error) if error.is(Failure::NotAllowed) => Rules::default(),
        review => Rules::of(review?),
    };
    let in_doubt = stream::iter(permissions.iter().filter(|it| !rules.grant(it)));
    let reviews = in_doubt.map(async |Permission { verb, resource, subresource }| {
        let attributes =
            json!({"verb": verb, "group": resource.group(), "resource": resource.plural(), "subresource": subresource});
        let request = Request::list(&Resource::of::<SelfSubjectAccessReview>(), &Namespace::default())
            .create(&json!({"spec": {"resourceAttributes": attributes}}));
        let review: SelfSubjectAccessReview = ask(request, site, api).await?;
        let slash = if subresource.is_empty() { "" } else { "/" };
        let whose = site.map(|site| format!(" ({})", site.name)).unwrap_or_default();
        let allowed = review.status.is_some_and(|status| status.allowed);
        Ok((!allowed).then(|| format!("{verb} {resource}{slash}{subresource}{whose}")))
    });
    reviews.buffered(4).try_filter_map(async |denied| Ok(denied)).try_collect().await
}

async fn ask<T: DeserializeOwned>(
    mut request: Request,
    site: Option<&Site>,
    api: &Api,
) -> Result<T, RequestError> {
    if let Some(site) = site {
        site.channel.authorize(&mut request).await?;
    }
    request.parse(&site.map_or(api, |site| &site.channel.api).call(&request).await?)
}
