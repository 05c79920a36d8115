//! `shoal reconcile`: queues a key at its owner.

use anyhow::{Result, ensure};
use serde::Serialize;
use shoal_proto::v1::{Key, ReconcileRequest, ReconcileResponse};

use super::CommonArgs;
use super::connect::failure;
use super::object::ObjectArgs;
use crate::cli::output::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    objects: ObjectArgs,
    /// Only in this controller [default: in each that reconciles the object]
    #[arg(long, value_name = "NAME")]
    controller: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(Serialize)]
struct Queued<'a> {
    key: &'a Key,
    #[serde(flatten)]
    response: ReconcileResponse,
}

/// As in kubectl, an object that fails does not keep the others from being queued.
pub async fn run(Args { objects, controller, common }: Args, aliases: &[(&str, &str)]) -> Result<()> {
    let cluster = common.open().await?;
    let keys = objects.keys(&cluster.client).await?;
    let (mut admin, controller) =
        (cluster.connect().await?.admin, cluster.controller(controller.as_deref(), aliases));
    let (mut responses, mut rows, mut failures) = (Vec::new(), Vec::new(), Vec::new());
    for key in &keys.items {
        let request = ReconcileRequest { key: Some(key.clone()), controller: controller.clone() };
        match admin.reconcile(request).await.map(tonic::Response::into_inner) {
            Ok(response) => {
                let row =
                    |name: &String| [key.kind.clone(), key.path(), name.clone(), response.owner.clone()];
                rows.extend(response.controllers.iter().map(row));
                responses.push(Queued { key, response });
            }
            Err(status) => failures.push(failure(status).to_string()),
        }
    }
    if !responses.is_empty() {
        let header = ["KIND", "OBJECT", "QUEUED IN", "OWNER"];
        common.output.print(&keys.answered_by(responses), |_| table(header, rows))?;
    }
    failures.dedup();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
