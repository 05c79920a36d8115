//! The scenarios, a file for each controller. A module that is left out of [`all`] fails the lint.

mod admission_policy;
mod cron_job;
mod daemon_set;
mod deletion;
mod deployment;
mod gates;
mod identity;
mod job;
mod network;
mod nodes;
mod policy;
mod replica_set;
mod root_ca;
mod selinux;
mod service_account;
mod stateful_set;
mod storage;

use super::Scenario;

/// Whether the sandboxes are of 1.31, which lacks some roles and parts of CEL.
fn is_old() -> bool {
    shoal_sandbox::Release::chosen().is_ok_and(|it| it == shoal_sandbox::Release::V1_31)
}

pub fn all() -> Vec<Scenario> {
    let files = [
        // In the order of the modules.
        admission_policy::scenarios(),
        cron_job::scenarios(),
        daemon_set::scenarios(),
        deletion::scenarios(),
        deployment::scenarios(),
        gates::scenarios(),
        identity::scenarios(),
        job::scenarios(),
        network::scenarios(),
        policy::scenarios(),
        nodes::scenarios(),
        replica_set::scenarios(),
        root_ca::scenarios(),
        selinux::scenarios(),
        service_account::scenarios(),
        stateful_set::scenarios(),
        storage::scenarios(),
    ];
    files.into_iter().flatten().collect()
}
