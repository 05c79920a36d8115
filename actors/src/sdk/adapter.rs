//! Runs a controller that was written for kube-runtime.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use http::header::USER_AGENT;
use http::{Method, Request};
use kube::Client;
use kube::client::Body;
use kube::runtime::controller::Action;
use tower::BoxError;

use super::cache_reader::{CachedJson, typed};
use super::declarations::Declared;
use super::supervise::{not_owner, supervise};
use super::{Declarations, FencingToken, Typed};
use crate::client::Writer;
use crate::runtime::{Controller, ControllerDefinition, Error, ReconcileRequest};

/// Makes a controller of a kube-runtime `reconcile` and `error_policy`, as they are.
///
/// `declare` takes the place of the `owns` and `watches` calls, and lists what `reconcile`
/// [needs](Declarations::requires). `context` is called for each reconcile, with a client that sends nothing
/// once this replica has lost the object; state that must last goes in an `Arc` that it clones.
///
/// **Kept:** one reconcile at a time for an object in the whole ring, failover, cancellation, the epoch, the harm of
/// a panic or a hang staying with its key, metrics, and the admin API.
///
/// **Lost:** a reconcile may not see what the one before it wrote, on this replica or another; there are no dry runs;
/// requests have no flow control and no spans; and a client from elsewhere does not pass the gate.
pub fn adapt<K, Context, Failure, Reconciling>(
    name: &'static str,
    declare: impl FnOnce(&mut Declarations<K>) + Send + 'static,
    reconcile: impl Fn(Arc<K>, Arc<Context>) -> Reconciling + Send + Sync + 'static,
    error_policy: impl Fn(Arc<K>, &Failure, Arc<Context>) -> Action + Send + Sync + 'static,
    context: impl Fn(Client, FencingToken) -> Arc<Context> + Send + Sync + 'static,
) -> ControllerDefinition
where
    K: Typed,
    Context: Send + Sync + 'static,
    Failure: Display,
    Reconciling: Future<Output = Result<Action, Failure>> + Send + 'static,
{
    let parts = Arc::new((reconcile, error_policy, context));
    let run: ReconcileFn<K> = Box::new(move |object, client, fence| {
        let parts = parts.clone();
        Box::pin(async move {
            let (reconcile, error_policy, context) = &*parts;
            let context = context(client, fence);
            match reconcile(object.clone(), context.clone()).await {
                Ok(action) => (action, None),
                Err(failure) => (error_policy(object, &failure, context), Some(format!("{failure:#}"))),
            }
        })
    });
    ControllerDefinition::new(name, move |setup| KubeRuntimeAdapter {
        declared: Declared::collect(name, setup, declare),
        run,
    })
}

/// Gives the next action, and the failure if there was one.
type ReconcileFn<K> = Box<
    dyn Fn(Arc<K>, Client, FencingToken) -> futures::future::BoxFuture<'static, (Action, Option<String>)>
        + Send
        + Sync,
>;

struct KubeRuntimeAdapter<K> {
    declared: Arc<Declared<K>>,
    run: ReconcileFn<K>,
}

impl<K: Typed> Controller for KubeRuntimeAdapter<K> {
    type Facts = ();
    type Plan = Option<Arc<CachedJson<K>>>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        self.declared.object(&request.key)
    }

    async fn execute(&self, object: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some(object) = object else { return Ok(()) };
        let (object, held) = (typed(&object).map_err(Error::terminal)?, writer.held());
        let work = (self.run)(object, gated_client(writer), FencingToken::of(held));
        let (action, failure) = supervise(held, self.declared.deadline, work).await?;
        delay(&action)?.inspect(|delay| writer.requeue_after(*delay));
        // The policy's timer takes the place of back-off.
        failure.map_or(Ok(()), |failure| Err(Error::new(failure).terminal()))
    }
}

fn gated_client(writer: &Writer) -> Client {
    let (api, held) = (writer.api().clone(), writer.held().clone());
    let namespace = api.default_namespace().to_owned();
    let send = move |mut request: Request<Body>| {
        let (api, held) = (api.clone(), held.clone());
        async move {
            request.headers_mut().insert(USER_AGENT, held.user_agent.clone());
            if !held.may_send(request.method() != Method::GET) {
                api.count_gate_refusal();
                return Err(BoxError::from(not_owner("send a request")));
            }
            Ok(api.forward(request).await?)
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

/// An `Action` shows its delay only through `Debug`, so what is read there is checked against it.
fn delay(action: &Action) -> Result<Option<Duration>, Error> {
    if *action == Action::await_change() {
        return Ok(None);
    }
    let text = format!("{action:?}");
    let read = || {
        let shown = text.split_once("Some(")?.1.split_once(')')?.0;
        let (number, unit) = shown.split_at(shown.find(char::is_alphabetic)?);
        let places = 3 * ["ns", "µs", "ms", "s"].iter().position(|it| *it == unit)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        format!("{whole}{fraction:0<places$}").parse().ok().map(Duration::from_nanos_u128)
    };
    let delay = read().filter(|delay| Action::requeue(*delay) == *action);
    delay.map(Some).ok_or_else(|| Error::new(format!("cannot read the delay in {text}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_delay_is_read_exactly() {
        assert_eq!(delay(&Action::await_change()).unwrap(), None);
        let nanos = [0, 7, 1_500, 20_000_000, 1_000_001, 1_000_000_001, 300_000_000_000];
        for expected in nanos.map(Duration::from_nanos).into_iter().chain([Duration::MAX]) {
            assert_eq!(delay(&Action::requeue(expected)).unwrap(), Some(expected));
        }
    }
}
