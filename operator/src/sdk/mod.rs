//! [`Operator`]: makes a program of a user's controllers.

mod command_line;
mod commands;
mod manifests;

use std::net::{Ipv4Addr, TcpListener};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;
use futures::future::OptionFuture;
use kube::CustomResourceExt;
use serde_json::Value;
use shoal_actors::sdk::{Reconciler, Typed};
use shoal_actors::{ControllerDefinition, Error, Options, RingId, Runtime};

use self::commands::with_own_advice;
use self::manifests::{Installation, yaml};
use crate::config::kubeconfig;
use crate::webhook::{self, AdmissionWebhook, Webhooks};

/// A program that runs controllers on a ring of its own. It never holds kube-controller-manager's Lease.
///
/// Its commands are `run`, `manifests`, `crds`, `rbac`, `plan`, and those with which `shoal` looks into a ring.
#[must_use]
pub struct Operator {
    name: &'static str,
    namespace: &'static str,
    version: &'static str,
    crds: Vec<Value>,
    controllers: Vec<ControllerDefinition>,
    webhooks: Webhooks,
}

#[derive(Args)]
struct NoFlags {}

impl Operator {
    /// An operator whose `name` is also that of its ring, its ServiceAccount and its field manager.
    ///
    /// The ring's Leases are in `namespace`, where the operator may write every Lease: give it one of its own.
    /// `--ring` and `--ring-namespace` override the two.
    pub fn new(name: &'static str, namespace: &'static str) -> Self {
        Self {
            name,
            namespace,
            version: "",
            crds: Vec::new(),
            controllers: Vec::new(),
            webhooks: Webhooks::default(),
        }
    }

    /// What `--version` prints beside shoal's version, usually `env!("CARGO_PKG_VERSION")`.
    pub fn version(self, version: &'static str) -> Self {
        Self { version, ..self }
    }

    /// Adds the definition of `K` to those that the `crds` command prints. Several versions of one kind make one
    /// definition, and **the one that is added first is stored**.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.crds.push(serde_json::json!(K::crd()));
        self
    }

    /// Has a webhook convert between two versions of a kind. Each function must pass `metadata` on, and may keep what
    /// the other version has no field for in an annotation. Further versions are reached by way of those in between.
    ///
    /// A failure fails each list that holds the object, so refuse what cannot be converted with a [validator](Self::validator).
    pub fn conversion<A: Typed + CustomResourceExt, B: Typed + CustomResourceExt>(
        mut self,
        forth: impl Fn(A) -> Result<B, Error> + Send + Sync + 'static,
        back: impl Fn(B) -> Result<A, Error> + Send + Sync + 'static,
    ) -> Self {
        self.webhooks.conversions.add(forth);
        self.webhooks.conversions.add(back);
        self
    }

    /// Has a webhook fill in each `K` that is created or updated, in any of its versions. `default` also gets the object that an update
    /// replaces. Fields that `K` does not know stay.
    pub fn defaulter<K: Typed>(
        mut self,
        default: impl Fn(&mut K, Option<&K>) + Send + Sync + 'static,
    ) -> Self {
        self.webhooks.add(AdmissionWebhook::defaulting(default));
        self
    }

    /// Has a webhook check each `K` that is created or updated, in any of its versions. `validate` also gets the object that an update
    /// replaces, and the user gets its error.
    ///
    /// Like a defaulter, it is not asked about an update that changes only finalizers or owners.
    pub fn validator<K: Typed>(
        mut self,
        validate: impl Fn(&K, Option<&K>) -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        self.webhooks.add(AdmissionWebhook::validating(validate));
        self
    }

    /// Adds a reconciler. Its Events, metrics and keys bear `name`.
    pub fn reconciler(self, name: &'static str, reconciler: impl Reconciler) -> Self {
        self.controller(ControllerDefinition::of(name, reconciler))
    }

    /// Adds a controller from [`adapt`](crate::adapt), or one that implements [`shoal_actors::Controller`].
    pub fn controller(mut self, controller: ControllerDefinition) -> Self {
        self.controllers.push(controller);
        self
    }

    /// Carries out the command line. Call it from a plain `fn main`: it brings its own Tokio runtime.
    pub fn main(self) -> ExitCode {
        self.main_with(|operator, NoFlags {}| operator)
    }

    /// Like [`main`](Self::main), with flags of your own on `run` and `rbac`. `finish` gets them, inside the Tokio
    /// runtime, and adds the controllers that depend on them. `manifests` and `plan` take them after `--`.
    pub fn main_with<Flags: Args>(self, finish: impl FnOnce(Self, Flags) -> Self) -> ExitCode {
        let result = || {
            ensure!(
                tokio::runtime::Handle::try_current().is_err(),
                "`Operator::main` brings its own Tokio runtime; remove `#[tokio::main]`"
            );
            RingId::new(self.name, self.namespace)?;
            let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let result = threads.block_on(self.run_command(finish));
            threads.shutdown_background();
            result
        };
        match result() {
            Ok(code) => code,
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        }
    }

    /// What the command `manifests` prints without flags, as YAML for a test to apply.
    pub fn manifests(self) -> Result<String> {
        let installation = Installation::new(self.name, RingId::new(self.name, self.namespace)?);
        yaml(&self.objects(&installation)?)
    }

    /// Runs one replica inside a test, until this future is dropped. It listens only on loopback, and has no
    /// probes and no admin API.
    ///
    /// A test's API server reaches no Service, so it has the webhooks called at its own address. Of several replicas, the one
    /// that started last gets the calls.
    pub async fn serve(self, cluster: kube::Config) -> Result<()> {
        let (name, ring) = (self.name, RingId::new(self.name, self.namespace)?);
        self.check(&ring)?;
        let mut serve_webhooks = None;
        if !self.webhooks.is_empty() {
            let (listener, client) =
                (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, kubeconfig::client(cluster.clone())?);
            let url = format!("https://{}", listener.local_addr()?);
            serve_webhooks = Some(webhook::serve(self.webhooks, listener, client, ring.clone(), Some(url)));
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let mut options =
            Options::new(cluster, format!("test-{}", address.port()).parse()?, listener, address);
        (options.ring, options.field_manager) = (ring, name.into());
        tokio::select! {
            result = Runtime::new(options, self.controllers).run(std::future::pending()) => {
                result.map_err(|error| with_own_advice(name, error.into()))
            }
            Some(Err(error)) = OptionFuture::from(serve_webhooks) => Err(error),
        }
    }
}
