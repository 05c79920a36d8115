//! Checks, before the replica joins the ring, that it reaches the API server and has the permissions it
//! needs.
//!
//! An outage is waited out. A missing permission or an untrusted certificate ends the process with the cause,
//! since a replica that joined anyway would hold keys that it cannot serve.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde::de::DeserializeOwned;
use serde_json::json;
use shoal_connection::Refusals;
use tokio::time::sleep;
use tracing::{info, warn};

use super::granted_rules::GrantedRules;
use super::setup::Permission;
use super::{ControllerContext, RuntimeError};
use crate::api::{ApiServer, Failure, Request, RequestError, Verb};
use crate::backoff::Backoff;
use crate::cache::Informer;
use crate::object::{Namespace, Resource};

const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Waits until the API server answers.
pub(super) async fn wait_for_api_server(api: &ApiServer) -> Result<(), RuntimeError> {
    check(api, &[], &[]).await
}

/// Waits for the API server, and checks permissions. It fails only on what no retry would fix.
pub(super) async fn check(
    api: &ApiServer,
    informers: &[Arc<Informer>],
    contexts: &[Arc<ControllerContext>],
) -> Result<(), RuntimeError> {
    let (mut failures, mut refusals) = (0_u32, Refusals::default());
    let mut reported: Option<Instant> = None;
    loop {
        let error = match check_once(api, informers, contexts).await {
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
                if reported.is_none_or(|at| at.elapsed() > LOG_INTERVAL) {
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

async fn check_once(
    api: &ApiServer,
    informers: &[Arc<Informer>],
    contexts: &[Arc<ControllerContext>],
) -> Result<(), RuntimeError> {
    api.call(&Request::path("/version")).await?;
    let reads: Vec<_> = informers
        .iter()
        .flat_map(|informer| {
            [Verb::LIST, Verb::WATCH].map(|verb| Permission {
                verb,
                resource: informer.resource.clone(),
                namespace: informer.scope().namespace,
            })
        })
        .collect();
    let mut missing = denied(&reads, None, api).await?;
    if !missing.is_empty() {
        missing.sort();
        let cure = "bind a ClusterRole with these verbs to the kubeconfig's user";
        return Err(RuntimeError::MissingPermissions { missing, cure });
    }
    let missing_for = async |context: &Arc<ControllerContext>| {
        let missing = denied(&context.setup.permissions, Some(context), api).await?;
        // A release that lacks a controller's resource lacks its role too, and an upgrade brings both.
        Ok::<_, RequestError>(if missing.is_empty() || can_run(context, api).await? {
            missing
        } else {
            Vec::new()
        })
    };
    let unconditional = contexts.iter().filter(|context| context.setup.enabled_in.is_none());
    let missing: Vec<_> = stream::iter(unconditional).map(missing_for).buffered(4).try_concat().await?;
    let cure = if contexts.iter().any(|context| context.client.token().is_some()) {
        "grant these verbs to each controller's ServiceAccount in kube-system"
    } else {
        "pass --use-service-account-credentials, or bind a ClusterRole with these verbs to the kubeconfig's user"
    };
    if missing.is_empty() { Ok(()) } else { Err(RuntimeError::MissingPermissions { missing, cure }) }
}

/// Names the permissions that are denied, among those that only the cluster's version calls for.
pub(super) async fn denied_in_this_version(
    api: &ApiServer,
    contexts: &[Arc<ControllerContext>],
) -> Result<Vec<String>, RequestError> {
    let mut missing = Vec::new();
    for context in contexts.iter().filter(|context| context.setup.is_enabled()) {
        let setup = &context.setup;
        let conditional =
            setup.conditional_permissions.iter().filter(|(_, applies)| applies(setup.version.get()));
        let of_gated_controller = setup.permissions.iter().filter(|_| setup.enabled_in.is_some());
        let needed = Vec::from_iter(conditional.map(|it| &it.0).chain(of_gated_controller).cloned());
        missing.extend(denied(&needed, Some(context), api).await?);
    }
    Ok(missing)
}

/// Logs what [`denied_in_this_version`] finds. The reconciles that need such a permission fail, and say so too.
pub(super) async fn warn_of_denials(api: ApiServer, contexts: Vec<Arc<ControllerContext>>) {
    let missing = denied_in_this_version(&api, &contexts).await.unwrap_or_default().join(", ");
    if !missing.is_empty() {
        warn!(missing, "some features of this cluster's version lack permissions; grant these verbs");
    }
}

/// Whether the API server serves all that a controller needs.
async fn can_run(context: &ControllerContext, api: &ApiServer) -> Result<bool, RequestError> {
    for informer in context.setup.reads.essential() {
        match api.call(&informer.scope().list(&informer.resource).metadata_only().page(1, "")).await {
            Err(error) if error.is(Failure::NotServed) => return Ok(false),
            response => drop(response?),
        }
    }
    Ok(true)
}

/// Names the permissions that are denied to a controller, or else to the process.
async fn denied(
    permissions: &[Permission],
    context: Option<&ControllerContext>,
    api: &ApiServer,
) -> Result<Vec<String>, RequestError> {
    if permissions.is_empty() {
        return Ok(Vec::new());
    }
    let rules = match send_review(GrantedRules::request(), context, api).await {
        Err(error) if error.is(Failure::NotAllowed) => GrantedRules::default(),
        review => GrantedRules::of(review?),
    };
    let unconfirmed = stream::iter(permissions.iter().filter(|it| !rules.grant(it)));
    let reviews = unconfirmed.map(async |Permission { verb, resource, namespace }| {
        let (verb, subresource) = (verb.name(), verb.subresource());
        let attributes =
            json!({
            "verb": verb, "group": resource.group(), "resource": resource.plural(), "subresource": subresource, "namespace": namespace,
        });
        let request = Request::list(&Resource::of::<SelfSubjectAccessReview>(), &Namespace::default())
            .create(&json!({"spec": {"resourceAttributes": attributes}}));
        let review: SelfSubjectAccessReview = send_review(request, context, api).await?;
        let slash = if subresource.is_empty() { "" } else { "/" };
        let whose = context.map(|context| format!(" ({})", context.name)).unwrap_or_default();
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        let allowed = review.status.is_some_and(|status| status.allowed);
        Ok((!allowed).then(|| format!("{verb} {resource}{slash}{subresource}{place}{whose}")))
    });
    reviews.buffered(4).try_filter_map(async |denied| Ok(denied)).try_collect().await
}

async fn send_review<T: DeserializeOwned>(
    mut request: Request,
    context: Option<&ControllerContext>,
    api: &ApiServer,
) -> Result<T, RequestError> {
    if let Some(context) = context {
        context.client.as_controller.authorize(&mut request).await?;
    }
    request.parse(&context.map_or(api, |context| &context.client.as_controller.api).call(&request).await?)
}
