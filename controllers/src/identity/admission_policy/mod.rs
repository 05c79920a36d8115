//! Type-checks a ValidatingAdmissionPolicy's expressions against the kinds that it matches, and puts the warnings
//! in its status.
//!
//! The counterpart of KCM's `validatingadmissionpolicy-status-controller`. The API server has compiled each expression
//! already, with `object` and `params` untyped, so only the errors that their schemas reveal are left. A value whose
//! type shoal does not know is dynamic, which fits anywhere. So shoal may miss a warning of KCM's, but adds none.

mod check;
mod functions;
mod report;
mod schema;
#[cfg(test)]
mod tests;
mod types;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::admissionregistration::v1 as admission;
use serde::Deserialize;
use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Discovery, Error, Failure, Kind, Meta, Object, Patch, Reader,
    ReconcileRequest, Resource, Slim, Verb, Writer,
};

use self::report::TypeCheckResult;
use self::schema::OpenApiDocument;

/// KCM looks no further once a rule has matched this many kinds.
const MAX_KINDS_PER_RULE: usize = 10;
/// The most rules, and the most kinds, that are looked at.
const MAX_KINDS: usize = 40;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Policy {
    spec: admission::ValidatingAdmissionPolicySpec,
    status: admission::ValidatingAdmissionPolicyStatus,
}

impl Kind for Policy {
    type Keep = Slim;

    fn resource() -> Resource {
        Resource::of::<admission::ValidatingAdmissionPolicy>()
    }
}

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("validatingadmissionpolicy-status-controller", |setup| {
        setup.requires::<Policy>(&[Verb::PATCH_STATUS]);
        // A reconcile holds schemas of some megabytes.
        setup.workers(2);
        PolicyTypeChecker(setup.reconciles())
    })
}

struct PolicyTypeChecker(Cache<Policy>);

/// The kinds that a policy is about, and the OpenAPI documents that describe them.
#[derive(Default)]
struct PolicySchemas {
    kinds: Vec<Resource>,
    params: Option<Resource>,
    /// By API version.
    documents: BTreeMap<String, OpenApiDocument>,
}

/// The kinds that `rules` name without wildcards. As in KCM, the empty group stands for any.
fn matched(rules: &[admission::NamedRuleWithOperations], served: &[Resource]) -> Vec<Resource> {
    let mut kinds = Vec::new();
    for rule in rules.iter().take(MAX_KINDS) {
        let [groups, versions, plurals] = [&rule.api_groups, &rule.api_versions, &rule.resources]
            .map(|it| it.as_deref().unwrap_or_default());
        if groups.iter().chain(versions).any(|it| it.contains('*')) {
            continue;
        }
        let named = served.iter().filter(|resource| {
            versions.iter().any(|it| it == resource.version().as_str())
                && plurals.iter().any(|it| it == resource.plural().as_str())
                && groups.iter().any(|it| it.is_empty() || it == resource.group().as_str())
        });
        let before = kinds.len();
        kinds.extend(named.take(MAX_KINDS_PER_RULE).cloned());
        if kinds.len() - before == MAX_KINDS_PER_RULE {
            break;
        }
    }
    kinds.sort_by_key(|it| (it.group().to_string(), it.version().to_string(), it.kind().to_string()));
    kinds.dedup();
    kinds.truncate(MAX_KINDS);
    kinds
}

/// Every version of every resource, by group, version and plural.
fn served(discovery: &Discovery) -> Vec<Resource> {
    let kinds = discovery.resources().map(|it| discovery.versions(it.resource.group(), it.resource.kind()));
    let mut all: Vec<_> = kinds.flatten().map(|it| it.resource.clone()).collect();
    all.sort_by_cached_key(|it| (it.group().to_string(), it.version().to_string(), it.plural().to_string()));
    all
}

impl PolicySchemas {
    async fn fetch(spec: &admission::ValidatingAdmissionPolicySpec, live: &Reader) -> Result<Self, Error> {
        let discovery = live.discover(Duration::ZERO).await?;
        let rules = spec.match_constraints.as_ref().and_then(|it| it.resource_rules.as_deref());
        let kinds = matched(rules.unwrap_or_default(), &served(&discovery));
        let params = spec.param_kind.as_ref().and_then(|wanted| {
            let (api_version, kind) = (wanted.api_version.as_deref()?, wanted.kind.as_deref()?);
            let group = api_version.split_once('/').map_or("", |(group, _)| group);
            let mut versions = discovery.resolve(group, &kind.into()).iter().map(|it| &it.resource);
            versions.find(|it| *it.api_version() == api_version).cloned()
        });
        let mut documents = BTreeMap::new();
        for resource in kinds.iter().chain(&params) {
            if documents.contains_key(resource.api_version().as_str()) {
                continue;
            }
            let path: &[&str] = match resource.group().as_str() {
                "" => &["openapi", "v3", "api", resource.version()],
                group => &["openapi", "v3", "apis", group, resource.version()],
            };
            let document = match live.get_path(path, &[]).await {
                // A kind without a schema goes unchecked.
                Err(error)
                    if matches!(
                        error.failure(),
                        Failure::NotFound | Failure::NotServed | Failure::Malformed
                    ) =>
                {
                    OpenApiDocument::default()
                }
                answer => answer?,
            };
            documents.insert(resource.api_version().to_string(), document);
        }
        Ok(Self { kinds, params, documents })
    }
}

impl Controller for PolicyTypeChecker {
    type Facts = Option<(Arc<Object<Policy>>, PolicySchemas)>;
    type Plan = Option<(Meta, TypeCheckResult)>;

    async fn observe(&self, request: &ReconcileRequest, live: &Reader) -> Result<Self::Facts, Error> {
        let unchecked = |policy: &Arc<Object<Policy>>| {
            policy.status.observed_generation < Some(policy.meta.generation)
                || policy.status.type_checking.is_none()
        };
        let Some(policy) = self.0.at(&request.key).filter(unchecked) else { return Ok(None) };
        let schemas = PolicySchemas::fetch(&policy.spec, live).await?;
        Ok(Some((policy, schemas)))
    }

    fn plan(&self, _: &ReconcileRequest, facts: Self::Facts) -> Result<Self::Plan, Error> {
        let Some((policy, schemas)) = facts else { return Ok(None) };
        Ok(Some((policy.meta.clone(), report::inspect(&policy.spec, &schemas)?)))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        let Some((policy, TypeCheckResult { warnings, unchecked })) = plan else { return Ok(()) };
        if !unchecked.is_empty() {
            let (first, count) = (&unchecked[0], unchecked.len());
            tracing::warn!(policy = %policy.name, first, count, "expressions are past the limits of the type check");
        }
        let checked = if warnings.is_empty() { json!({}) } else { json!({"expressionWarnings": warnings}) };
        let body = json!({
            "apiVersion": policy.resource.api_version(), "kind": policy.resource.kind(),
            "metadata": {"name": policy.name},
            "status": {"observedGeneration": policy.generation, "typeChecking": checked},
        });
        // Apply under KCM's field manager name, so that each can remove the other's warnings.
        let patch = Patch::apply("validatingadmissionpolicy-status", body).of_status().if_unchanged();
        Ok(writer.patch(&policy, patch).await.map(drop)?)
    }
}
