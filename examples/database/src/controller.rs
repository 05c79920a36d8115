//! The controller.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use shoal_operator::prometheus_client::metrics::{counter::Counter, family::Family};
use shoal_operator::{
    ChildOptions, Declarations, Error, Event, FencingToken, Plan, Reconciler, WriteFailure,
};

use crate::children;
use crate::v1::Database;

/// Each child gets this label, and the caches hold nothing else of those kinds.
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";

/// Serves every database.
#[derive(Default)]
pub struct Databases {
    failed_writes: Family<[(&'static str, String); 1], Counter>,
}

impl Reconciler for Databases {
    type Object = Database;

    fn declare(&self, uses: &mut Declarations<Database>) {
        uses.status().finalizer("example.com/close").supports_dry_run().triggers_on_generation::<Database>();
        uses.creates::<Secret>().only_with_label::<Secret>(MANAGED_BY, "database");
        uses.owns::<ConfigMap>().only_with_label::<ConfigMap>(MANAGED_BY, "database");
        uses.owns::<Service>().only_with_label::<Service>(MANAGED_BY, "database");
        uses.owns::<StatefulSet>().only_with_label::<StatefulSet>(MANAGED_BY, "database");
        uses.triggers_on_generation::<StatefulSet>().triggers_on(progress);
        uses.metric(
            "database_failed_writes",
            "Writes that the API server did not take",
            self.failed_writes.clone(),
        );
    }

    fn plan(&self, database: &Database, plan: &mut Plan<Database>) -> Result<(), Error> {
        // The claims outlive the database, and what is on them opens only with this password.
        let password = plan
            .own_with(children::password(database)?, ChildOptions::default().create_once().outlive_owner())?;
        let adopting = ChildOptions::default().adopt();
        let config = plan.own_with(children::config(database)?, adopting)?;
        let mut is_up_to_date = false;
        // The servers go by what is stored, so they never start ahead of it, or with someone else's Secret.
        if let Some((_, stored)) = password.get().zip(config.get()) {
            let servers = plan.own_with(children::servers(database, stored)?, adopting)?;
            is_up_to_date =
                config.current().and(servers.current()).is_some_and(|it| progress(it).is_up_to_date);
        }
        plan.own_with(children::headless_service(database)?, adopting)?;
        plan.own_with(children::service(database)?, adopting)?;

        let replicas = database.spec.replicas;
        let ready = plan.children::<StatefulSet>()?.iter().map(|it| progress(it).ready).sum();
        plan.status().ready_replicas = ready;
        plan.condition(
            "Ready",
            is_up_to_date && ready == replicas,
            "Servers",
            format!("{ready} of {replicas} servers are ready"),
        );
        plan.condition("Applied", true, "Applied", "");
        Ok(())
    }

    fn write_failed(&self, _: &Database, failure: &WriteFailure, plan: &mut Plan<Database>) {
        self.failed_writes.get_or_create(&[("kind", failure.kind().into())]).inc();
        plan.condition("Applied", false, "Refused", failure.to_string());
    }

    async fn cleanup(&self, _: &Database, plan: &mut Plan<Database>, _: FencingToken) -> Result<(), Error> {
        plan.event(Event::normal("Closed", "Its claims and its password stay"));
        Ok(())
    }
}

/// All that the plan reads of a StatefulSet's status. No other change of that triggers it.
#[derive(PartialEq)]
struct Progress {
    ready: i32,
    is_up_to_date: bool,
}

fn progress(set: &StatefulSet) -> Progress {
    let status = set.status.clone().unwrap_or_default();
    let is_seen = status.observed_generation == set.metadata.generation;
    Progress {
        ready: status.ready_replicas.unwrap_or(0),
        is_up_to_date: is_seen
            && status.updated_replicas.unwrap_or(0)
                == set.spec.as_ref().and_then(|it| it.replicas).unwrap_or(1),
    }
}
