//! Each flag of the real binary is honoured, has no effect or is refused, as `docs/flags.md` says.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use shoal_controllers::features::Gate;
use shoal_sandbox::Release;

use super::run;

/// KCM takes these, and leaves them out of its help.
const HIDDEN: [(&str, &str); 2] = [("--allow-untagged-cloud", ""), ("--node-sync-period", "duration")];
/// The flags of 1.35 to 1.37, whose programs cannot be downloaded.
const NEWER: [(&str, &str); 6] = [
    ("--concurrent-device-taint-eviction-syncs", "int32"),
    ("--concurrent-disruption-syncs", "int32"),
    ("--concurrent-resourceclaim-syncs", "int32"),
    ("--controller-shutdown-timeout", "duration"),
    ("--min-compatibility-version", "strings"),
    ("--tls-curve-preferences", "int32Slice"),
];
/// What a replica says once all its flags have passed, as the tests' `KUBECONFIG` names no file.
const PASSED: &str = "cannot read kubeconfig";

struct Flag {
    name: String,
    /// Go's name for its type; empty for a switch.
    kind: String,
    default: Option<String>,
}

impl Flag {
    /// A value that asks for something.
    fn sample(&self) -> String {
        let value = match &*self.kind {
            "" => "true",
            "duration" => "1m30s",
            "float" | "float32" => "0.5",
            "int" | "int32" | "Level" => "7",
            "ip" => "127.0.0.1",
            _ => "x",
        };
        format!("{}={value}", self.name)
    }
}

async fn kcm_flags(release: Release) -> Result<Vec<Flag>> {
    let parse = |line: &str| {
        // Lines that go on with a description are indented further.
        let rest = line
            .strip_prefix("      --")
            .or_else(|| line.strip_prefix("  -")?.get(1..)?.strip_prefix(", --"))?;
        let head = rest.split("  ").next()?;
        let (name, kind) = head.split_once(' ').unwrap_or((head, ""));
        let default =
            rest.rsplit_once("(default ").map(|(_, it)| it.trim_matches(['"', '[', ']', ')']).into());
        Some(Flag { name: format!("--{name}"), kind: kind.into(), default })
    };
    let unlisted = HIDDEN.into_iter().chain(NEWER).map(|(name, kind)| Flag {
        name: name.into(),
        kind: kind.into(),
        default: None,
    });
    Ok(release.kcm_help().await?.lines().filter_map(parse).chain(unlisted).collect())
}

/// For each flag in a table's last column, its section and the first cell of its row.
fn documented() -> Result<BTreeMap<String, (String, String)>> {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/flags.md"))?;
    let (mut section, mut flags) = ("", BTreeMap::new());
    for line in page.lines() {
        section = line.strip_prefix("## ").unwrap_or(section);
        let Some((first, last)) = line.strip_prefix("| ").and_then(|row| row.split_once(" | ")) else {
            continue;
        };
        if ["Honoured", "No effect", "Refused"].contains(&section) {
            for name in last.split('`').filter(|word| word.starts_with("--") && !word.starts_with("---")) {
                let row = (section.into(), first.replace('`', ""));
                ensure!(flags.insert(name.into(), row).is_none(), "docs/flags.md lists {name} twice");
            }
        }
    }
    Ok(flags)
}

#[tokio::test]
async fn every_flag_is_treated_as_the_manual_says() -> Result<()> {
    let (flags, mut documented) = (kcm_flags(Release::V1_34).await?, documented()?);
    assert_eq!(flags.len(), 151);
    let names: BTreeSet<_> = flags.iter().map(|flag| &flag.name).collect();
    assert!(kcm_flags(Release::chosen()?).await?.iter().all(|flag| names.contains(&flag.name)));
    let (_, help) = run(&["run", "--help"]).await?;
    let shown: BTreeSet<_> = help.split([' ', '\n', ',', ']']).collect();

    for flag @ Flag { name, .. } in &flags {
        let (section, reason) =
            documented.remove(name).with_context(|| format!("docs/flags.md lacks {name}"))?;
        if section == "Honoured" {
            ensure!(shown.contains(&**name), "`shoal run --help` lacks {name}");
            continue;
        }
        let (code, said) = run(&["run", &flag.sample()]).await?;
        let (verdict, passes) =
            if section == "Refused" { ("is refused", false) } else { ("has no effect", true) };
        let says_why = |line: &str| {
            line.contains(name)
                && line.to_lowercase().contains(&format!("{verdict}; {reason}").to_lowercase())
        };
        let fits = code == Some(1) && said.contains(PASSED) == passes && said.lines().any(says_why);
        ensure!(fits, "{name} {verdict}, as {reason:?}, and yet:\n{said}");
    }
    documented.remove("--pod-eviction-timeout");
    ensure!(documented.is_empty(), "KCM has none of {documented:?}");

    // Spelling out a default asks for nothing that shoal does not do.
    let defaults = flags.iter().filter_map(|flag| Some(format!("{}={}", flag.name, flag.default.as_ref()?)));
    let (_, said) = run(&Vec::from_iter(["run".into()].into_iter().chain(defaults))).await?;
    ensure!(said.contains(PASSED), "{said}");
    Ok(())
}

#[tokio::test]
async fn every_gate_is_known_and_judged() -> Result<()> {
    let help = Release::V1_34.kcm_help().await?;
    let gates = help.lines().filter_map(|line| line.trim().split_once("=true|false ("));
    let gates: Vec<_> = gates.map(|(name, rest)| (name, rest.contains("default=true"))).collect();
    assert!(gates.len() > 100);
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/versions.md"))?;
    let page: String = page.lines().filter(|line| line.starts_with('|')).collect();
    let quoted = |name: &str| format!("`{}`", name.trim_start_matches("kube:"));
    let (honoured, others): (Vec<_>, Vec<_>) = gates
        .into_iter()
        .partition(|(name, _)| Gate::ALL.iter().any(|gate| gate.name() == name.trim_start_matches("kube:")));
    let (fixed, foreign): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|(name, _)| page.contains(&quoted(name)));

    let flipped = foreign.iter().chain(&honoured).map(|(name, default)| format!("{name}={}", !default));
    let kept =
        fixed.iter().filter(|(name, _)| *name != "kube:AllBeta").map(|(name, on)| format!("{name}={on}"));
    let (_, said) = run(&["run", "--feature-gates", &Vec::from_iter(flipped.chain(kept)).join(",")]).await?;
    ensure!(said.contains(PASSED) && said.matches("has no effect").count() == foreign.len(), "{said}");
    for (name, default) in fixed {
        let asked = format!("{}={}", name.trim_start_matches("kube:"), !default);
        let (_, said) = run(&["run", "--feature-gates", &asked]).await?;
        ensure!(said.contains(&format!("error: --feature-gates={asked} is refused")), "{said}");
    }
    Ok(())
}

#[tokio::test]
async fn go_spellings_pass_and_mistakes_are_named() -> Result<()> {
    let cases = [
        ("--leader-elect=False --profiling=0 --use-service-account-credentials=T", PASSED),
        ("-v=2 -v 3 --v=4 -v5", PASSED),
        ("--node-monitor-period 1m30.5s --concurrent_rc_syncs=3 --kube_api_qps 50", PASSED),
        (
            "--kubeconfig= --master= --root-ca-file= --cloud-config= --feature-gates= --disabled-metrics=",
            PASSED,
        ),
        ("--enable-leader-migration --enable-leader-migration=false", PASSED),
        ("--feature-gates=JobManagedBy=false --feature-gates=kube:JobManagedBy=true,", PASSED),
        ("--feature-gates=JobManagedBy=false --feature-gates=NodeSwap=true", "JobManagedBy=false is refused"),
        ("--emulated-version=kube=1.34 --leader-elect-resource-lock=leases", PASSED),
        ("--emulated-version=v1.37.0 --feature-gates=HPAGeneration=false,AtomicFIFO=true", PASSED),
        ("--emulated-version=1.33", "counts as 1.34"),
        (
            "--emulated-version=1.38",
            "--emulated-version=1.38 is refused; shoal knows Kubernetes 1.31 to 1.37",
        ),
        ("--emulated-version=1.35.2", "expected a minor release"),
        ("--emulated-version=wardle=1.2", "not about the component kube"),
        ("--feature-gates=WorkloadWithJob=true", "WorkloadWithJob=true is refused"),
        ("--feature-gates=TaintTolerationComparisonOperators=false", "always acts as if it were on"),
        ("--kubeconfig=/nonexistent/a --kubeconfig=/nonexistent/a_b", "/nonexistent/a_b"),
        ("--feature-gates=JobManagedbBy=true", "has no gate \"JobManagedbBy\""),
        ("--feature-gates=NodeSwap", "is not NAME=true"),
        ("--concurrent-job-syncs=0", "invalid value '0' for '--concurrent-job-syncs"),
        ("--log-flush-frequency=5", "invalid value '5' for '--log-flush-frequency"),
        ("--leader-elect-resource-name=shoal-ring", "one of the ring's own Leases"),
        ("--leader-elect-lease-duration=5s", "has no effect below 15s"),
        ("--no-such-flag", "unexpected argument '--no-such-flag'"),
        ("--version", env!("CARGO_PKG_VERSION")),
    ];
    for (line, expected) in cases {
        let (_, said) = run(&Vec::from_iter(["run"].into_iter().chain(line.split(' ')))).await?;
        if !said.contains(expected) {
            bail!("{line} should bring {expected:?}, and brought:\n{said}");
        }
    }
    Ok(())
}
