//! What the runtime promises to any controller, shown with one that misbehaves on request.

use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Event, Kind, Meta, Options, Patch, ReconcileRequest,
    Resource, Runtime, Slim, Writer,
};
use shoal_harness::until;

use super::*;

#[derive(Debug, serde::Deserialize)]
struct CounterView {
    #[serde(default)]
    data: CounterData,
}

/// `done` is a number only by convention, so the API server accepts what this view cannot decode.
#[derive(Debug, Default, serde::Deserialize)]
struct CounterData {
    done: Option<Done>,
}

#[derive(Debug, serde::Deserialize)]
#[serde(try_from = "String")]
struct Done(usize);

impl TryFrom<String> for Done {
    type Error = std::num::ParseIntError;
    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl Kind for CounterView {
    type Keep = Slim;
    fn resource() -> Resource {
        Resource::of::<core::ConfigMap>()
    }
}

const STEPS: usize = 20;

/// Counts each ConfigMap up to [`STEPS`], with one write in each reconcile and no precondition.
struct CountingController {
    counters: Cache<CounterView>,
    panics: AtomicUsize,
    release: Arc<OnceLock<()>>,
}

impl Controller for CountingController {
    type Facts = ();
    type Plan = Option<(Meta, usize)>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(counter) = self.counters.at(&request.key).filter(|it| it.meta.namespace == "default") else {
            return Ok(None);
        };
        match counter.meta.name.as_str() {
            "hangs" => _ = self.release.wait(),
            "panics" => assert!(self.panics.fetch_add(1, Ordering::Relaxed) >= 3, "on purpose"),
            _ => {}
        }
        let done = counter.data.done.as_ref().map_or(0, |done| done.0);
        Ok((done < STEPS).then(|| (counter.meta.clone(), done + 1)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((counter, done)) = plan else { return Ok(()) };
        // Without read-your-writes, this would plan the same step again at once.
        writer.requeue_after(Duration::ZERO);
        writer.patch(&counter, Patch::merge(json!({"data": {"done": done.to_string()}}))).await?;
        writer.record_event(&counter, Event::normal("Counted", "one more"));
        Ok(())
    }
}

#[tokio::test]
async fn a_key_that_panics_hangs_or_cannot_be_decoded_harms_only_itself() -> Result<()> {
    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?;
    let release = Arc::new(OnceLock::new());
    let latch = release.clone();
    let counter = ControllerDefinition::new("counter", |setup| {
        setup.workers(2);
        CountingController { counters: setup.reconciles(), panics: AtomicUsize::new(0), release: latch }
    });
    let runtime = Runtime::new(
        Options::new(cluster.admin().config(), "solo".parse()?, listener, address),
        vec![counter],
    );
    let monitor = runtime.handle();
    let finished = async |name| {
        cluster.wait_for::<core::ConfigMap>("default", name, "/data/done", STEPS.to_string()).await
    };

    let script = async {
        for (name, done) in [("hangs", "0"), ("garbled", "many"), ("panics", "0"), ("plain", "0")] {
            let map = json!({"metadata": {"name": name}, "data": {"done": done}});
            cluster.create::<core::ConfigMap>("default", &map).await?;
        }
        tokio::try_join!(finished("plain"), finished("panics"))?;
        ensure!(!monitor.metrics().contains("shoal_cache_undecodable_total 0"));
        cluster.patch::<core::ConfigMap>("default", "garbled", &json!({"data": {"done": "0"}})).await?;
        release.get_or_init(|| ());
        tokio::try_join!(finished("hangs"), finished("garbled"))?;
        until("each step to be written once, and its Events to be counted on one", async || {
            let writes = cluster.writes()?;
            let steps = writes.iter().filter(|(_, event)| event.object.resource == "configmaps").count();
            let events = cluster.list::<core::Event>("default", "").await?;
            let counts: Vec<_> =
                events.iter().filter(|it| it["reason"] == "Counted").map(|it| &it["count"]).collect();
            ensure!(
                steps == 4 * STEPS && counts == [&json!(STEPS); 4],
                "{steps} writes, Events of {counts:?}"
            );
            Ok(())
        })
        .await
    };
    let mut outcome = None;
    runtime.run(async { outcome = Some(script.await) }).await?;
    outcome.unwrap_or_else(|| Err(anyhow::anyhow!("the runtime stopped by itself")))
}
