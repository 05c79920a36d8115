//! Names an object as kubectl does.

use anyhow::{Context, Result, bail, ensure};
use kube::core::discovery::v2::APIGroupDiscovery;
use serde::ser::{Serialize, SerializeMap, Serializer};
use shoal_proto::v1::Key;

use crate::diagnosis::near_miss;

/// The group of the keys that stand for a decision, and not for an object.
pub const SYNTHETIC: &str = "shoal.dev";

#[derive(clap::Args)]
pub struct ObjectArgs {
    /// The objects' kind, as kubectl takes it: deployment, rs, widgets.example.com; or KIND/NAME
    kind: String,
    /// The objects; without NS, in the namespace of -n or of the kubeconfig. After a KIND/NAME, more of those.
    #[arg(value_name = "NS/NAME")]
    objects: Vec<String>,
    /// The objects' namespace
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
}

/// Something about each object that was named. As in kubectl, it is printed as `items` if several were.
pub struct PerObject<T> {
    pub items: Vec<T>,
    is_list: bool,
}

impl<T> PerObject<T> {
    /// The answers about these objects.
    pub fn answered_by<A>(&self, items: Vec<A>) -> PerObject<A> {
        PerObject { items, is_list: self.is_list }
    }
}

impl<T: Serialize> Serialize for PerObject<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let ([item], false) = (&self.items[..], self.is_list) {
            return item.serialize(serializer);
        }
        let mut list = serializer.serialize_map(Some(1))?;
        list.serialize_entry("items", &self.items)?;
        list.end()
    }
}

/// A kind that the API server has.
pub struct ResolvedKind {
    pub group: String,
    pub kind: String,
    namespaced: bool,
}

/// The kinds that the API server has.
pub struct Kinds(Vec<APIGroupDiscovery>);

impl Kinds {
    pub async fn discover(client: &kube::Client) -> Result<Self> {
        let (core, others) =
            tokio::try_join!(client.list_core_api_versions_aggregated(), client.list_api_groups_aggregated())
                .context("cannot ask the API server for its kinds")?;
        Ok(Self(core.items.into_iter().chain(others.items).collect()))
    }

    pub fn find(&self, wanted: &str) -> Result<ResolvedKind> {
        self.0.iter().find_map(|group| find_kind(group, wanted)).with_context(|| {
            let resources =
                self.0.iter().flat_map(|group| &group.versions).flat_map(|version| &version.resources);
            let names = resources.flat_map(|it| it.resource.iter().chain(&it.singular_resource));
            let hint = near_miss::hint(near_miss::nearest(wanted, names.map(String::as_str)));
            format!(
                "the API server has no kind {wanted:?}{hint}; `kubectl api-resources` lists those that it has"
            )
        })
    }
}

impl ObjectArgs {
    /// Takes the namespace of a `-n` that stood earlier in the command line, unless it has its own.
    pub fn or_in(self, namespace: Option<String>) -> Self {
        Self { namespace: self.namespace.or(namespace), ..self }
    }

    pub async fn keys(&self, client: &kube::Client) -> Result<PerObject<Key>> {
        let named = self.kinds_and_objects()?;
        let kinds = Kinds::discover(client).await?;
        let key = |&(wanted, object): &(&str, &str)| match (kinds.find(wanted), wanted.split_once('.')) {
            (Err(_), Some((kind, SYNTHETIC))) => Ok(Key::new(SYNTHETIC, kind, "", object)),
            (kind, _) => kind?.key(object, self.namespace.as_deref(), client.default_namespace()),
        };
        Ok(PerObject { items: named.iter().map(key).collect::<Result<_>>()?, is_list: named.len() > 1 })
    }

    fn kinds_and_objects(&self) -> Result<Vec<(&str, &str)>> {
        let Self { kind, objects, .. } = self;
        if kind.contains('/') {
            let all = std::iter::once(kind).chain(objects);
            return all
                .map(|it| {
                    it.split_once('/').with_context(|| format!("{it:?} is not KIND/NAME, as {kind:?} is"))
                })
                .collect();
        }
        ensure!(!objects.is_empty(), "name the object too, as in `{kind} NS/NAME` or `{kind}/NAME`");
        Ok(objects.iter().map(|object| (&**kind, &**object)).collect())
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
