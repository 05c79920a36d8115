//! `shoal reconcile`: queues a key at its owner.

use anyhow::Result;
use shoal_proto::v1::ReconcileRequest;

use super::CommonArgs;
use super::connect::failure;
use super::object::ObjectArgs;
use crate::cli::output::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    object: ObjectArgs,
    /// Only in this controller [default: in each that reconciles the object]
    #[arg(long, value_name = "NAME")]
    controller: Option<String>,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(Args { object, controller, common }: Args) -> Result<()> {
    let cluster = common.open().await?;
    let key = object.key(&cluster.client).await?;
    let request = ReconcileRequest { key: Some(key.clone()), controller: controller.unwrap_or_default() };
    let response = cluster.admin().await?.reconcile(request).await.map_err(failure)?.into_inner();
    common.output.print(&response, |response| {
        let row =
            |controller: &String| [key.kind.clone(), key.path(), controller.clone(), response.owner.clone()];
        table(["KIND", "OBJECT", "QUEUED IN", "OWNER"], response.controllers.iter().map(row))
    })
}
