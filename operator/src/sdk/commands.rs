//! Carries out the commands of an operator's program.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures::future::OptionFuture;
use serde_json::Value;
use shoal_actors::{ControllerDefinition, Namespace, Options, RingId, RuntimeError};
use shoal_shard::RingError;

use super::Operator;
use super::command_line::{Command, Invocation, ManifestsArgs, RunArgs};
use super::manifests::{Installation, Replicas, yaml};
use crate::cli::stop_requested;
use crate::config::kubeconfig;
use crate::plan::OperatorModel;
use crate::server::addresses;
use crate::webhook;

impl Operator {
    pub(super) async fn run_command<Flags: Args>(
        self,
        finish: impl FnOnce(Self, Flags) -> Self,
    ) -> Result<ExitCode> {
        let invocation = Invocation::parse(self.command_line::<Flags>(), std::env::args_os());
        match invocation.command()? {
            Command::Run(run) => finish(self, invocation.own_flags()?).run(*run).await?,
            Command::Manifests(args) => {
                let (run, flags) = invocation.as_run()?;
                print(&finish(self, flags).all_manifests(args, run, invocation.run_flags()?)?)?;
            }
            Command::Crds(args) => {
                print(
                    &Installation::new(self.name, args.ring()?)
                        .crds(&self.crds, &self.webhooks.conversions)?,
                )?;
            }
            Command::Rbac { ring, watch } => {
                let operator = finish(self, invocation.own_flags()?).limited_to(watch.namespace.as_ref());
                check_ring(&ring.ring()?)?;
                print(
                    &Installation::new(operator.name, ring.ring()?)
                        .rbac(operator.controllers, &operator.webhooks)?,
                )?;
            }
            Command::Admin(command) => {
                command.run(&[]).await.map_err(|error| with_own_advice(self.name, error))?
            }
            Command::Plan(args) => {
                let (run, flags) = invocation.as_run()?;
                let Self { name, controllers, webhooks, .. } =
                    finish(self, flags).limited_to(run.watch.namespace.as_ref());
                let model =
                    OperatorModel { field_manager: name, controllers, conversions: webhooks.conversions };
                return args.run_with(model).await;
            }
            Command::Completions(args) => args.print(self.command_line::<Flags>())?,
        }
        Ok(ExitCode::SUCCESS)
    }

    /// All but the Deployment.
    pub(super) fn objects(self, installation: &Installation) -> Result<Vec<Value>> {
        check_ring(&installation.ring)?;
        let crds = installation.crds(&self.crds, &self.webhooks.conversions)?;
        let webhooks = installation.webhooks(&self.webhooks, &crds);
        Ok([crds, installation.rbac(self.controllers, &self.webhooks)?, webhooks].concat())
    }

    fn all_manifests(self, args: ManifestsArgs, run: RunArgs, flags: Vec<String>) -> Result<Vec<Value>> {
        let installation = Installation {
            watch_namespace: run.watch.namespace.clone().unwrap_or_default(),
            webhook_url: args.webhook_url,
            ..Installation::new(self.name, run.replica.target.ring()?)
        };
        let webhook_port = (!self.webhooks.is_empty()).then_some(run.webhook_bind.port());
        let (grpc_port, http_port) = (run.replica.grpc_bind.port(), run.replica.http_bind.port());
        let replicas = args.image.map(|image| Replicas {
            image,
            count: args.replicas,
            flags,
            grpc_port,
            http_port,
            webhook_port,
        });
        let mut objects = self.limited_to(run.watch.namespace.as_ref()).objects(&installation)?;
        objects.extend(replicas.map(|replicas| installation.deployment(replicas)));
        Ok(objects)
    }

    fn limited_to(mut self, namespace: Option<&Namespace>) -> Self {
        if let Some(namespace) = namespace {
            self.controllers =
                self.controllers.into_iter().map(|it| it.watch_namespace(namespace.clone())).collect();
        }
        self
    }

    async fn run(self, RunArgs { replica, workers, watch, webhook_bind }: RunArgs) -> Result<()> {
        let (stop, ring) = (stop_requested()?, replica.target.ring()?);
        self.check(&ring)?;
        let Self { name, controllers, webhooks, .. } = self.limited_to(watch.namespace.as_ref());
        let limit = |definition: ControllerDefinition| {
            if let Some(workers) = workers { definition.workers(workers.get()) } else { definition }
        };
        let kube = replica.target.config().await;
        // A shadow replica writes nothing, and so could not get a certificate.
        let serve_webhooks = match kube.as_ref().ok().filter(|_| !webhooks.is_empty() && !replica.shadow) {
            Some(kube) => {
                let listener = addresses::listen(webhook_bind, "--webhook-bind")?;
                Some(webhook::serve(webhooks, listener, kubeconfig::client(kube.clone())?, ring, None))
            }
            None => None,
        };
        let adjust = |options: &mut Options| {
            options.field_manager = name.into();
            // A replica that watched less than its peers would leave the rest of its partitions' keys alone.
            options
                .shared_flags
                .insert("--watch-namespace".into(), watch.namespace.unwrap_or_default().to_string());
        };
        tokio::select! {
            // The replica goes first, as it starts the log.
            biased;
            result = replica.serve(kube, controllers.into_iter().map(limit).collect(), adjust, None, stop) => {
                result.map_err(|error| with_own_advice(name, error))
            }
            Some(Err(error)) = OptionFuture::from(serve_webhooks) => Err(error).context("cannot serve on --webhook-bind"),
        }
    }

    pub(super) fn check(&self, ring: &RingId) -> Result<()> {
        ensure!(!self.controllers.is_empty(), "there is no controller; add one with `Operator::reconciler`");
        let mut names = std::collections::HashSet::new();
        if let Some(twice) =
            self.controllers.iter().map(ControllerDefinition::name).find(|it| !names.insert(*it))
        {
            bail!("two controllers are called {twice:?}; give each a name of its own");
        }
        check_ring(ring)
    }
}

/// The advice of the runtime and of the ring is about `shoal run`.
pub(super) fn with_own_advice(name: &str, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(RuntimeError::MissingPermissions { missing, .. }) => {
            anyhow::anyhow!("not allowed to {}; apply what `{name} rbac` prints", missing.join(", "))
        }
        _ if matches!(error.downcast_ref(), Some(RingError::NoRing(_))) => {
            anyhow::anyhow!(error.to_string().replace("`shoal run`", &format!("`{name} run`")))
        }
        _ => error,
    }
}

/// A ring runs only the controllers that all its members have, so joining shoal's would stop the cluster's.
fn check_ring(ring: &RingId) -> Result<()> {
    ensure!(*ring != RingId::default(), "the ring {ring} is shoal's own; choose another with --ring");
    Ok(())
}

fn print(objects: &[Value]) -> Result<()> {
    match std::io::stdout().write_all(yaml(objects)?.as_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
