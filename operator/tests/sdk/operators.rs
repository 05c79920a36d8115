//! Two operators that misbehave on request. What they do outside the cluster is a line in a file.

use std::io::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::runtime::finalizer::{self, finalizer};
use kube::{Api, Client, CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{from_value, json};
use shoal_operator::{Declarations, Error, Event, FencingToken, Operator, Plan, Reconciler, Verb, adapt};
use tokio::time::sleep;

pub const RING_NAMESPACE: &str = "operators";

#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Widget", namespaced, status = "Status")]
#[serde(default)]
pub struct WidgetSpec {
    mode: String,
    parts: Vec<String>,
    secret: Option<String>,
    #[schemars(with = "Option<String>")]
    address: Option<IpAddr>,
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Gadget", namespaced, status = "Status")]
pub struct GadgetSpec {
    mode: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    observed_generation: i64,
    passes: u64,
    epoch: u64,
    conditions: Vec<Condition>,
}

#[derive(Clone, clap::Args)]
struct JournalFlags {
    /// Stands for a system outside the cluster
    #[arg(long, default_value = "/nonexistent")]
    journal: PathBuf,
}

impl JournalFlags {
    fn entry(&self, name: &str, what: &str, fence: &FencingToken) {
        let line = format!("{name} {what} {} {}\n", fence.epoch(), std::process::id());
        let file = std::fs::File::options().append(true).create(true).open(&self.journal);
        file.and_then(|mut file| file.write_all(line.as_bytes())).expect("the journal takes a line");
    }
}

/// One line of the journal.
#[derive(Clone, Debug)]
pub struct JournalEntry {
    pub name: String,
    pub what: String,
    pub epoch: u64,
    pub pid: u32,
}

pub fn journal_entries(journal: &Path) -> Vec<JournalEntry> {
    let parse = |line: &str| {
        let [name, what, epoch, pid] = Vec::from_iter(line.strip_suffix('\n')?.split(' ')).try_into().ok()?;
        Some(JournalEntry {
            name: name.into(),
            what: what.into(),
            epoch: epoch.parse().ok()?,
            pid: pid.parse().ok()?,
        })
    };
    std::fs::read_to_string(journal).unwrap_or_default().split_inclusive('\n').filter_map(parse).collect()
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn block() -> ! {
    loop {
        std::thread::park();
    }
}

struct Widgets(JournalFlags);

impl Reconciler for Widgets {
    type Object = Widget;

    fn declare(&self, uses: &mut Declarations<Widget>) {
        uses.owns::<ConfigMap>().status().finalizer("example.com/forget");
        uses.refers_to::<Secret>(|widget| Vec::from_iter(widget.spec.secret.clone()));
    }

    fn plan(&self, widget: &Widget, plan: &mut Plan<Widget>) -> Result<(), Error> {
        match widget.spec.mode.as_str() {
            "plan-panics" => panic!("as asked"),
            "plan-blocks" => block(),
            "terminal" => return Err(Error::new("no such widget can be").terminal()),
            "count" => plan.status().passes += 1,
            _ => {}
        }
        for part in &widget.spec.parts {
            let data: serde_json::Map<_, _> =
                widget.spec.parts.iter().map(|it| (it.clone(), json!("x"))).collect();
            plan.own::<ConfigMap>(from_value(json!({"metadata": {"name": part}, "data": data}))?)?;
        }
        let secret = widget.spec.secret.as_ref().map(|name| plan.get::<Secret>(name)).transpose()?;
        plan.condition("Ready", secret.is_none_or(|found| found.is_some()), "Secret", "");
        plan.prune::<ConfigMap>()
    }

    async fn act(&self, widget: &Widget, plan: &mut Plan<Widget>, fence: FencingToken) -> Result<(), Error> {
        let entry = |what| self.0.entry(&widget.name_any(), what, &fence);
        entry("act");
        match widget.spec.mode.as_str() {
            "act-panics" => panic!("as asked"),
            "act-blocks" => block(),
            "act-hangs" => std::future::pending().await,
            "act-fails" => return Err(Error::new("the other system is down")),
            "again" => plan.requeue_after(Duration::from_millis(100)),
            "hold" => {
                let _guard = OnDrop(|| entry("dropped"));
                loop {
                    sleep(Duration::from_millis(50)).await;
                    entry("step");
                }
            }
            _ => {}
        }
        plan.status().epoch = fence.epoch();
        Ok(())
    }

    async fn cleanup(
        &self,
        widget: &Widget,
        plan: &mut Plan<Widget>,
        fence: FencingToken,
    ) -> Result<(), Error> {
        self.0.entry(&widget.name_any(), "cleanup", &fence);
        match widget.spec.mode.as_str() {
            "again" => plan.requeue_after(Duration::from_millis(100)),
            _ => plan.event(Event::normal("Forgotten", "as asked")),
        }
        Ok(())
    }
}

struct Context {
    client: Client,
    outside: JournalFlags,
    fence: FencingToken,
}

async fn reconcile(
    gadget: Arc<Gadget>,
    context: Arc<Context>,
) -> Result<Action, finalizer::Error<kube::Error>> {
    let api = Api::<Gadget>::namespaced(context.client.clone(), "default");
    let (name, mode) = (gadget.name_any(), gadget.spec.mode.clone());
    let entry = |what| context.outside.entry(&name, what, &context.fence);
    finalizer(&api, "example.com/forget", gadget, async |event| {
        if let finalizer::Event::Cleanup(_) = event {
            entry("cleanup");
            return Ok(Action::await_change());
        }
        match mode.as_str() {
            "fails" => _ = api.get_status("none").await?,
            "hangs" => std::future::pending().await,
            "slow" => {
                entry("in");
                sleep(Duration::from_millis(200)).await;
                entry("out");
            }
            "leaks" => drop(tokio::spawn(leak(api.clone(), context.clone()))),
            _ => {}
        }
        api.patch_status(&name, &PatchParams::default(), &Patch::Merge(json!({"status": {"passes": 1}})))
            .await?;
        Ok(Action::await_change())
    })
    .await
}

/// Goes on with a reconcile's client until the replica has lost the object, and notes what the client then does.
async fn leak(api: Api<Gadget>, context: Arc<Context>) {
    while context.fence.is_held() {
        sleep(Duration::from_millis(50)).await;
    }
    let refused = api.get_status("leaks").await.is_err_and(|it| it.to_string().contains("no longer holds"));
    context.outside.entry("leaks", if refused { "refused" } else { "sent" }, &context.fence);
}

fn error_policy(gadget: Arc<Gadget>, _: &finalizer::Error<kube::Error>, context: Arc<Context>) -> Action {
    context.outside.entry(&gadget.name_any(), "policy", &context.fence);
    Action::requeue(Duration::from_millis(300))
}

pub fn main(name: &str) -> ExitCode {
    if name == "widgets" {
        let operator = Operator::new("widgets", RING_NAMESPACE).crd::<Widget>();
        return operator.main_with(|operator, outside| operator.reconciler("widget", Widgets(outside)));
    }
    Operator::new("gadgets", RING_NAMESPACE).crd::<Gadget>().main_with(|operator, outside: JournalFlags| {
        let declare = |uses: &mut Declarations<Gadget>| {
            uses.requires::<Gadget>(&[Verb::PATCH, Verb::GET.on("status"), Verb::PATCH_STATUS])
                .deadline(Duration::from_secs(2));
        };
        let context = move |client, fence| Arc::new(Context { client, fence, outside: outside.clone() });
        operator.controller(adapt("gadget", declare, reconcile, error_policy, context))
    })
}
