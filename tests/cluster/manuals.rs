//! Follows the operator's manuals from top to bottom, beside an app that must not notice.

use anyhow::{Context, Result};

use crate::real_cluster::{RealCluster, current_kubernetes};

/// A section of a manual that has commands, with the steps that come before and after them.
struct Section {
    heading: &'static str,
    before: &'static str,
    after: &'static str,
}

const fn section(heading: &'static str, before: &'static str, after: &'static str) -> Section {
    Section { heading, before, after }
}

const OPERATIONS: [Section; 10] = [
    section("Prepare", "", "in_charge kcm"),
    section("Check", "", "in_charge kcm"),
    section("Take over a few controllers", "", "ring_has 3; in_charge kcm"),
    section("Take over everything", "", "ring_has 3; in_charge shoal"),
    section("Scale", "", "ring_has 5; in_charge shoal"),
    section(
        "Upgrade",
        "",
        "ring_has 5; in_charge shoal; helm rollback shoal -n kube-system --force-conflicts; ring_has 3",
    ),
    section("Hand back", "", "kcm_keeps_control_across_a_restart; deploy/hand-over; in_charge shoal"),
    section("Recover with the standby", "lose_every_replica", "ring_has 3; in_charge shoal"),
    section("Recover without a standby", "remove_kcm; lose_every_replica", "ring_has 3; in_charge shoal"),
    section("Go back", "restore_kcm", "in_charge kcm; shoal_is_gone"),
];

const RUNBOOKS: [Section; 5] = [
    section("Upgrade Kubernetes", "", "control_plane_is_upgraded"),
    section("Trust both CAs", "", "pods_trust 2"),
    section("Sign with the new CA", "", "pods_trust 2"),
    section("Drop the old CA", "", "pods_trust 1"),
    section(
        "Move to static pods",
        "",
        "ring_has 1; static_member_has_only_its_keys; static_member_survives_without_kcm",
    ),
];

/// Runs every `sh` block of a page. After each section the controllers must work, and the app must be as it was.
fn follow(cluster: &RealCluster, page: &str, sections: &[Section]) -> Result<()> {
    let found = page.split("\n##").map(|text| {
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        (text.lines().next().unwrap_or_default().trim_start_matches(['#', ' ']), Vec::from_iter(blocks))
    });
    let found = Vec::from_iter(found.filter(|(_, blocks)| !blocks.is_empty()));
    assert_eq!(
        Vec::from_iter(found.iter().map(|it| it.0)),
        Vec::from_iter(sections.iter().map(|it| it.heading))
    );
    let app = cluster.sh("app_inventory")?;
    for ((_, blocks), Section { heading, before, after }) in found.into_iter().zip(sections) {
        cluster.sh(before)?;
        for block in blocks {
            cluster.sh("kcm_matches_its_manifest")?;
            cluster.sh(block)?;
        }
        cluster.sh(&format!("{after}; controllers_work"))?;
        assert_eq!(cluster.sh("app_inventory")?, app, "{heading}");
    }
    Ok(())
}

#[test]
fn operations_work_as_written() -> Result<()> {
    let cluster = RealCluster::start("operations")?;
    cluster.control(&["shoal", "0.1.1"])?;
    cluster.join("w1")?;
    cluster.sh("start_app")?;
    cluster.under_traffic(|| follow(&cluster, include_str!("../../docs/operations.md"), &OPERATIONS))
}

#[test]
fn runbooks_work_as_written() -> Result<()> {
    let older = std::env::var_os("SHOAL_OLDER_KUBERNETES");
    let older = older
        .context("set SHOAL_OLDER_KUBERNETES to a directory with the programs of the last minor release")?;
    let cluster = RealCluster::start_with("runbooks", older.into())?;
    cluster.sh("adopt; allow_workloads_on_control_planes; start_app")?;
    cluster.control(&["kubernetes", &current_kubernetes()?.to_string_lossy()])?;
    cluster.under_traffic(|| follow(&cluster, include_str!("../../docs/runbooks.md"), &RUNBOOKS))?;
    // A join needs the bootstrap signer, the approver and the new CA.
    cluster.join("w1")?;
    cluster.sh("in_charge shoal").map(drop)
}
