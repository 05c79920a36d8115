//! Names an object as kubectl does.

use anyhow::{Context, Result, bail, ensure};
use kube::core::discovery::v2::APIGroupDiscovery;
use shoal_proto::v1::Key;

/// The group of the keys that stand for a decision, and not for an object.
pub const SYNTHETIC: &str = "shoal.dev";

#[derive(clap::Args)]
pub struct ObjectArgs {
    /// The object's kind, as kubectl takes it: deployment, rs, widgets.example.com; or KIND/NAME
    kind: String,
    /// The object; without NS, in the namespace of -n or of the kubeconfig
    #[arg(value_name = "NS/NAME")]
    pub object: Option<String>,
    /// The object's namespace
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
}

struct ResolvedKind {
    group: String,
    kind: String,
    namespaced: bool,
}

impl ObjectArgs {
    pub async fn key(&self, client: &kube::Client) -> Result<Key> {
        let (wanted, object) = match (&self.object, self.kind.split_once('/')) {
            (Some(object), _) => (&*self.kind, &**object),
            (None, Some(both)) => both,
            (None, None) => bail!("name the object too, as in `{0} NS/NAME` or `{0}/NAME`", self.kind),
        };
        let (core, others) =
            tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())
                .context("cannot ask the API server for its kinds")?;
        if let Some(kind) = core.items.iter().chain(&others.items).find_map(|group| find_kind(group, wanted))
        {
            return kind.key(object, self.namespace.as_deref(), client.default_namespace());
        }
        match wanted.split_once('.') {
            Some((kind, SYNTHETIC)) => Ok(Key::new(SYNTHETIC, kind, "", object)),
            _ => bail!(
                "the API server has no kind {wanted:?}; `kubectl api-resources` lists those that it has"
            ),
        }
    }
}

impl ResolvedKind {
    fn key(&self, object: &str, flag: Option<&str>, default: &str) -> Result<Key> {
        let flag = flag.filter(|it| !it.is_empty());
        let (namespace, name) = match (object.split('/').collect::<Vec<_>>().as_slice(), self.namespaced) {
            (parts, _) if parts.contains(&"") || parts.len() > 2 => {
                bail!("{object:?} is not NS/NAME or NAME")
            }
            ([namespace, name], true) => {
                ensure!(
                    flag.is_none_or(|it| it == *namespace),
                    "{object:?} and -n name different namespaces"
                );
                (*namespace, *name)
            }
            ([name], true) => (flag.unwrap_or(default), *name),
            ([name], false) => ("", *name),
            _ => bail!("a {} has no namespace; give its name alone", self.kind),
        };
        Ok(Key::new(&self.group, &self.kind, namespace, name))
    }
}

/// Matches `wanted` against kinds, plurals and short names, each alone or with `.group` or `.version.group`.
fn find_kind(group: &APIGroupDiscovery, wanted: &str) -> Option<ResolvedKind> {
    let group_name = group.metadata.as_ref().and_then(|meta| meta.name.clone()).unwrap_or_default();
    let (wanted, suffix) = wanted.split_once('.').unwrap_or((wanted, &group_name));
    let versions = group.versions.iter().filter(|api| {
        suffix == group_name
            || suffix.split_once('.') == Some((api.version.as_deref().unwrap_or_default(), &group_name))
    });
    versions.flat_map(|version| &version.resources).find_map(|resource| {
        let kind = resource.response_kind.as_ref()?.kind.as_ref()?;
        let mut names = resource.resource.iter().chain([kind]).chain(&resource.short_names);
        names.any(|name| name.eq_ignore_ascii_case(wanted)).then(|| ResolvedKind {
            group: group_name.clone(),
            kind: kind.clone(),
            namespaced: resource.scope.as_deref() == Some("Namespaced"),
        })
    })
}
