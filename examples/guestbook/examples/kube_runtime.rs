//! The same controller in plain kube-runtime, for comparison. It shares the CRD and the children.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use guestbook::{children, crd::Guestbook};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::{finalizer, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Kube(#[from] kube::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

struct Context {
    client: Client,
    recorder: Recorder,
}

async fn reconcile(book: Arc<Guestbook>, context: Arc<Context>) -> Result<Action, finalizer::Error<Error>> {
    let namespace = book.namespace().unwrap_or_default();
    let books = Api::namespaced(context.client.clone(), &namespace);
    finalizer(&books, "example.com/close", book, async |event| match event {
        finalizer::Event::Apply(book) => apply(&book, &namespace, &context.client).await,
        finalizer::Event::Cleanup(book) => cleanup(&book, &namespace, &context).await,
    })
    .await
}

async fn apply(book: &Guestbook, namespace: &str, client: &Client) -> Result<Action, Error> {
    let (name, params) = (book.name_any(), PatchParams::apply("guestbook").force());
    let mut status = book.status.clone().unwrap_or_default();
    status.observed_generation = book.metadata.generation.unwrap_or(0);
    if book.spec.image.is_empty() {
        set_condition(book, &mut status.conditions, "Stalled", true, "Failed", "spec.image is empty".into());
    } else {
        let (mut pods, mut service) = (children::deployment(book)?, children::service(book)?);
        pods.owner_references_mut().extend(book.controller_owner_ref(&()));
        service.owner_references_mut().extend(book.controller_owner_ref(&()));
        let pods = Api::<Deployment>::namespaced(client.clone(), namespace)
            .patch(&name, &params, &Patch::Apply(pods))
            .await?;
        Api::<Service>::namespaced(client.clone(), namespace)
            .patch(&name, &params, &Patch::Apply(service))
            .await?;

        let (wanted, seen) = (book.spec.replicas, pods.status.unwrap_or_default());
        let ready = seen.ready_replicas.unwrap_or(0);
        let updated = seen.updated_replicas.filter(|_| seen.observed_generation >= pods.metadata.generation);
        let done = ready == wanted && updated.unwrap_or(0) == wanted;
        status.ready_replicas = ready;
        status.conditions.retain(|it| it.type_ != "Stalled");
        let message = format!("{ready} of {wanted} pods are ready");
        set_condition(book, &mut status.conditions, "Ready", done, "Pods", message);
    }
    if book.status.as_ref() != Some(&status) {
        Api::<Guestbook>::namespaced(client.clone(), namespace)
            .patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({"status": status})))
            .await?;
    }
    Ok(Action::await_change())
}

fn set_condition(
    book: &Guestbook,
    all: &mut Vec<Condition>,
    kind: &str,
    holds: bool,
    why: &str,
    message: String,
) {
    let status = if holds { "True" } else { "False" };
    let same = all.iter().find(|it| it.type_ == kind && it.status == status);
    let condition = Condition {
        last_transition_time: same.map_or(Time(jiff::Timestamp::now()), |it| it.last_transition_time.clone()),
        observed_generation: book.metadata.generation,
        type_: kind.into(),
        status: status.into(),
        reason: why.into(),
        message,
    };
    all.retain(|it| it.type_ != kind);
    all.push(condition);
}

async fn cleanup(book: &Guestbook, namespace: &str, context: &Context) -> Result<Action, Error> {
    let services = Api::<Service>::namespaced(context.client.clone(), namespace);
    if services.get_opt(&book.name_any()).await?.is_some() {
        services.delete(&book.name_any(), &DeleteParams::default()).await?;
    }
    let event = Event {
        type_: EventType::Normal,
        reason: "Closed".into(),
        note: Some("The guestbook takes no more visitors".into()),
        action: "Close".into(),
        secondary: None,
    };
    context.recorder.publish(&event, &book.object_ref(&())).await?;
    Ok(Action::await_change())
}

fn error_policy(_: Arc<Guestbook>, error: &finalizer::Error<Error>, _: Arc<Context>) -> Action {
    tracing::warn!(%error, "reconcile failed");
    Action::requeue(Duration::from_secs(5))
}

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    tracing_subscriber::fmt::init();
    let client = Client::try_default().await?;
    let recorder = Recorder::new(client.clone(), "guestbook".into());
    Controller::new(Api::<Guestbook>::all(client.clone()), watcher::Config::default())
        .owns(Api::<Deployment>::all(client.clone()), watcher::Config::default())
        .owns(Api::<Service>::all(client.clone()), watcher::Config::default())
        .shutdown_on_signal()
        .run(reconcile, error_policy, Arc::new(Context { client, recorder }))
        .for_each(async |_| {})
        .await;
    Ok(())
}
