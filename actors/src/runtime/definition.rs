//! A controller that has not been started.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::context::DynController;
use super::setup::Permission;
use super::{Controller, RuntimeError, Setup};
use crate::api::Verb;
use crate::cache::Informers;
use crate::object::Namespace;

type BuildController = Box<dyn FnOnce(&mut Setup) -> Arc<dyn DynController> + Send>;

/// One thing that RBAC must allow.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    /// Empty if it must be allowed in all of them, or in the cluster scope.
    pub namespace: Namespace,
    /// The API group.
    pub group: String,
    /// The resource, with its subresource if it has one.
    pub resource: String,
    /// The verb.
    pub verb: &'static str,
}

/// A controller that has not been started: its name, and how to build it.
pub struct ControllerDefinition {
    name: &'static str,
    /// `None` if it always acts as the kubeconfig's user.
    pub(crate) account: Option<&'static str>,
    pub(crate) event_source: &'static str,
    pub(crate) queue: &'static str,
    pub(crate) supports_dry_run: bool,
    pub(crate) build: BuildController,
}

impl ControllerDefinition {
    /// A controller called `name`, which is also its ServiceAccount and the source of its Events.
    pub fn new<C: Controller>(
        name: &'static str,
        build: impl FnOnce(&mut Setup) -> C + Send + 'static,
    ) -> Self {
        let build: BuildController = Box::new(|setup| Arc::new(build(setup)));
        Self { name, account: Some(name), event_source: name, queue: name, supports_dry_run: false, build }
    }

    /// Names the account in `kube-system` that it writes as, when each controller has its own.
    pub fn account(self, account: &'static str) -> Self {
        Self { account: Some(account), ..self }
    }

    /// Makes it act as the kubeconfig's user, even when other controllers have accounts of their own.
    pub fn without_account(self) -> Self {
        Self { account: None, ..self }
    }

    /// Names the component that its Events come from.
    pub fn event_source(self, event_source: &'static str) -> Self {
        Self { event_source, ..self }
    }

    /// Names it in the `name` label of the `workqueue_*` metrics.
    pub fn queue_name(self, queue: &'static str) -> Self {
        Self { queue, ..self }
    }

    /// Declares that its reconciles have no effect except through their [`Writer`](crate::Writer). They may
    /// then be run with one that sends nothing, to show what they would do.
    pub fn supports_dry_run(self) -> Self {
        Self { supports_dry_run: true, ..self }
    }

    /// Overrides how many of its keys may reconcile at once in one replica.
    pub fn workers(self, workers: usize) -> Self {
        self.with_setup_hooks(|_| {}, move |setup| setup.workers(workers))
    }

    /// Changes its settings: `before` it makes its own declarations, and `after`.
    #[doc(hidden)]
    pub fn with_setup_hooks(
        self,
        before: impl FnOnce(&mut Setup) + Send + 'static,
        after: impl FnOnce(&mut Setup) + Send + 'static,
    ) -> Self {
        let inner = self.build;
        let build: BuildController = Box::new(|setup| {
            before(setup);
            let controller = inner(setup);
            after(setup);
            controller
        });
        Self { build, ..self }
    }

    /// Limits its caches of namespaced kinds to `namespace`, unless they name one themselves.
    #[doc(hidden)]
    pub fn watch_namespace(self, namespace: Namespace) -> Self {
        self.with_setup_hooks(|setup| setup.watch_namespace = namespace, |_| {})
    }

    /// Builds some controllers, to learn what they must be allowed.
    #[doc(hidden)]
    pub fn rules(controllers: Vec<Self>) -> Result<BTreeSet<Rule>, RuntimeError> {
        let (informers, mut rules) = (Arc::<Informers>::default(), BTreeSet::new());
        for Self { name, build, .. } in controllers {
            let mut setup = Setup::new(informers.clone());
            build(&mut setup);
            setup.finish(name)?;
            let mut add = |namespace: &Namespace, group: &str, plural: &str, verbs: &[Verb]| {
                rules.extend(verbs.iter().map(|verb| Rule {
                    namespace: namespace.clone(),
                    group: group.into(),
                    resource: format!("{plural}/{}", verb.subresource()).trim_end_matches('/').into(),
                    verb: verb.name(),
                }));
            };
            for informer in setup.reads.declared() {
                let resource = &informer.resource;
                add(
                    &informer.scope().namespace,
                    resource.group(),
                    resource.plural(),
                    &[Verb::LIST, Verb::WATCH],
                );
            }
            if setup.reads.has_all_kinds() {
                add(&Namespace::default(), "*", "*", &[Verb::LIST, Verb::WATCH]);
            }
            let subjects = setup.event_subject.as_ref().map(|it| setup.scope_of(it)).unwrap_or_default();
            add(&subjects.namespace, "", "events", &[Verb::CREATE, Verb::PATCH]);
            for Permission { verb, resource, namespace } in
                setup.permissions.iter().chain(setup.conditional_permissions.iter().map(|it| &it.0))
            {
                add(namespace, resource.group(), resource.plural(), &[*verb]);
            }
        }
        Ok(rules)
    }

    /// Builds it, to learn its views: each resource, and a function that shows what the view makes of some JSON.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn views(self) -> impl Iterator<Item = (crate::object::Resource, fn(&str) -> String)> {
        let mut setup = Setup::new(Arc::default());
        (self.build)(&mut setup);
        setup.reads.informers.all().into_iter().map(|informer| (informer.resource.clone(), informer.describe))
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }
}
