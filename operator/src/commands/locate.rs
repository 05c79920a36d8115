//! `shoal locate`: which replica reconciles an object.

use anyhow::{Context, Result, bail};
use kube::core::discovery::v2::APIGroupDiscovery;
use serde::Serialize;
use shoal_shard::{Epoch, Identity, Partition};

use crate::kubeconfig::Target;
use crate::output::{Format, table};

#[derive(clap::Args)]
pub struct Args {
    /// The object's kind, as kubectl takes it: deployment, rs, pods, widgets.example.com
    kind: String,
    /// The object, which need not exist; without NS, in the kubeconfig's namespace
    #[arg(value_name = "NS/NAME")]
    object: String,
    #[command(flatten)]
    target: Target,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

#[derive(Serialize)]
struct Location {
    partition: Partition,
    /// Null while the partition is between owners.
    owner: Option<Identity>,
    epoch: Option<Epoch>,
}

struct Kind {
    group: String,
    kind: String,
    namespaced: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.target.client().await?;
    let ring = shoal_shard::inspect(client.clone(), &args.target.ring()?).await?;
    let (core, others) =
        tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())
            .context("cannot ask the API server for its kinds")?;
    let Some(kind) = core.items.iter().chain(&others.items).find_map(|group| find_kind(group, &args.kind))
    else {
        bail!("the API server has no kind {:?}; `kubectl api-resources` lists those that it has", args.kind);
    };
    let (namespace, name) = match (args.object.split('/').collect::<Vec<_>>().as_slice(), kind.namespaced) {
        (parts, _) if parts.contains(&"") || parts.len() > 2 => {
            bail!("{:?} is not NS/NAME or NAME", args.object)
        }
        ([namespace, name], true) => (*namespace, *name),
        ([name], true) => (client.default_namespace(), *name),
        ([name], false) => ("", *name),
        _ => bail!("a {} has no namespace; give its name alone", kind.kind),
    };
    let partition = Partition::of(&kind.group, &kind.kind, namespace, name);
    let owner = ring.owner(partition);
    let location = Location {
        partition,
        owner: owner.map(|it| it.member.identity.clone()),
        epoch: owner.map(|it| it.epoch),
    };
    args.output.print(&location, |location| {
        let owner = location.owner.as_ref().map_or_else(|| "<none>".to_owned(), Identity::to_string);
        let row = [kind.kind, args.object.clone(), location.partition.index().to_string(), owner];
        table(["KIND", "OBJECT", "PARTITION", "OWNER"], [row])
    })
}

/// Matches `wanted` against kinds, plurals and short names, each with or without `.group`.
fn find_kind(group: &APIGroupDiscovery, wanted: &str) -> Option<Kind> {
    let group_name = group.metadata.as_ref().and_then(|meta| meta.name.clone()).unwrap_or_default();
    let wanted = match wanted.split_once('.') {
        Some((name, wanted_group)) => Some(name).filter(|_| wanted_group == group_name)?,
        None => wanted,
    };
    group.versions.iter().flat_map(|version| &version.resources).find_map(|resource| {
        let kind = resource.response_kind.as_ref()?.kind.as_ref()?;
        let mut names = resource.resource.iter().chain([kind]).chain(&resource.short_names);
        names.any(|name| name.eq_ignore_ascii_case(wanted)).then(|| Kind {
            group: group_name.clone(),
            kind: kind.clone(),
            namespaced: resource.scope.as_deref() == Some("Namespaced"),
        })
    })
}
