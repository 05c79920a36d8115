//! The operator as two processes on a real API server, under the roles that it prints, beside stock kube-controller-manager.

mod children;
mod commands;
mod in_process;
mod installed;
mod stale_caches;
mod webhooks;

use std::process::ExitCode;

use anyhow::Result;

use crate::installed::{AS_OPERATOR, Installed};

fn main() -> ExitCode {
    if std::env::var_os(AS_OPERATOR).is_some() {
        return database::operator().main();
    }
    if shoal_harness::is_chosen("database") {
        test().expect("the database's test fails");
    }
    ExitCode::SUCCESS
}

#[tokio::main]
async fn test() -> Result<()> {
    let cluster = Installed::start().await?;
    let result = steps(&cluster).await;
    if result.is_err() {
        cluster.replicas.iter().for_each(|replica| eprintln!("---\n{}", replica.process.log_tail(30)));
    }
    result
}

async fn steps(cluster: &Installed) -> Result<()> {
    shoal_harness::steps!(
        cluster,
        commands::it_has_a_version_and_one_definition,
        webhooks::one_replica_defaults_validates_and_converts,
        webhooks::a_server_side_apply_moves_to_the_newer_version,
        webhooks::a_deleted_authority_is_replaced,
        commands::plan_shows_a_creation,
        children::a_database_starts_and_rolls_with_its_settings,
        children::nothing_is_written_that_would_be_stored_the_same,
        children::filters_hide_what_the_plan_does_not_read,
        children::the_caches_hold_only_its_own_objects,
        commands::plan_shows_a_roll_a_refusal_and_a_deletion,
        children::the_password_outlives_the_database,
        children::orphans_are_adopted_and_a_refusal_does_not_freeze_the_status,
        commands::status_and_history_know_databases,
        webhooks::the_other_replica_serves_them_too,
        commands::the_printed_roles_are_narrow_and_were_enough,
        in_process::a_test_stores_what_the_api_server_would,
        stale_caches::an_orphan_is_not_adopted_rewritten_or_pruned_from_a_stale_cache,
        // It leaves a webhook behind that nobody serves.
        in_process::an_operator_inside_a_test_reads_metadata_and_serves_webhooks,
    );
    Ok(())
}
