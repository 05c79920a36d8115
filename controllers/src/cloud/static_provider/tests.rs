use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::FileWatcher;
use super::file::CloudConfig;
use crate::cloud::MachineState;
use crate::testing::mutations;

const FILE: &str = "\
machines:
  - name: a
    providerID: static://a
    zone: 1
    addresses:
      - {type: InternalIP, address: 192.0.2.11}
  - name: b
    providerID: static://b
    state: removed
pools:
  - name: public
    addresses: [198.51.100.10-198.51.100.12, 198.51.100.20, '2001:db8::/112']
...
";

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let plain = CloudConfig::parse(FILE).unwrap();
    let pools: Vec<_> = plain.pools.iter().map(ToString::to_string).collect();
    assert_eq!(pools, ["198.51.100.10/31", "198.51.100.12/32", "198.51.100.20/32", "2001:db8::/112"]);
    assert_eq!(plain.machine("a", None).unwrap().zone.as_deref(), Some("1"));
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    for text in [
        windows,
        FILE.replace('\n', "\r"),
        format!("---\n{FILE}\n# End.\n"),
        FILE.trim_end().into(),
        FILE.replace("...\n", ""),
    ] {
        assert_eq!(CloudConfig::parse(&text).as_ref(), Ok(&plain), "{text:?}");
    }
}

#[test]
fn a_truncated_file_never_replaces_one_with_an_end_marker() {
    let mut watcher = FileWatcher::default();
    assert!(matches!(watcher.poll(Ok(FILE.into())), Some(Ok(_))));
    for length in 0..FILE.trim_end().len() {
        let verdicts: Vec<_> = (0..5).filter_map(|_| watcher.poll(Ok(FILE[..length].into()))).collect();
        assert!(matches!(verdicts[..], [Err(_)]), "{length}");
    }
}

#[test]
fn a_file_without_an_end_marker_is_used_once_it_stops_changing() {
    let (mut watcher, text) = (FileWatcher::default(), FILE.replace("...\n", ""));
    for length in 0..text.len() {
        assert!((0..3).all(|_| watcher.poll(Ok(text[..length].into())).is_none()), "{length}");
    }
    let verdicts: Vec<_> = (0..6).map(|_| watcher.poll(Ok(text.clone()))).collect();
    assert_eq!(verdicts, [None, None, None, Some(CloudConfig::parse(FILE)), None, None]);
}

/// Each name and ID is the start of the next.
#[test]
fn a_truncated_file_never_removes_a_machine_that_the_whole_file_keeps() {
    let (mut rng, mut removals) = (StdRng::seed_from_u64(1), 0);
    let merged = "machines:\n- &a {name: a, providerID: a, state: removed}\n- <<: *a\n  name: b\n  providerID: b\n  state: running\n";
    let allocated_ip = (0..12).map(|_| {
        let entries = ["m1", "m11", "m111"].map(|name| {
            let state = ["running", "removed"][rng.random_range(0..2)];
            let mut fields =
                [format!("name: {name}"), format!("providerID: {name}"), format!("state: {state}")];
            fields.shuffle(&mut rng);
            format!("- {}\n", fields.join("\n  "))
        });
        format!("machines:\n{}", entries.into_iter().rev().collect::<String>())
    });
    for text in allocated_ip.chain([merged.into()]) {
        let whole = CloudConfig::parse(&format!("{text}...")).unwrap();
        for part in (0..=text.len()).filter_map(|length| CloudConfig::parse(&text[..length]).ok()) {
            for (name, machine) in part.machines.iter().filter(|it| it.1.state == MachineState::Removed) {
                assert_eq!(whole.machines.get(name), Some(machine), "{text}");
                removals += 1;
            }
        }
    }
    assert!(removals > 0);
}

#[test]
fn a_damaged_file_is_refused_or_keeps_the_rules() {
    let passed: Vec<_> = mutations(FILE, 400).filter_map(|text| CloudConfig::parse(&text).ok()).collect();
    assert!((1..400).contains(&passed.len()));
    for CloudConfig { machines, pools } in passed {
        let mut addresses = machines.values().flat_map(|it| &it.addresses).filter_map(|it| it.ip());
        assert!(addresses.all(|ip| pools.iter().all(|pool| !pool.contains(&ip))), "{machines:?} {pools:?}");
    }
}

#[test]
fn a_machine_is_found_only_if_its_name_and_id_match() {
    let config = CloudConfig::parse(FILE).unwrap();
    let state = |node, id| config.machine(node, Some(id)).map(|machine| machine.state);
    assert_eq!(state("b", "static://b"), Some(MachineState::Removed));
    assert_eq!((state("a", "static://b"), state("b", "static://a")), (None, None));
}

#[test]
fn errors_name_their_cause() {
    let cases = [
        ("zone:", "zoen:", "unknown field `zoen`"),
        ("removed", "remved", "\"remved\" is not running"),
        ("zone: 1", "zone: rack 1", "cannot be a label"),
        ("name: b", "name: a", "two machines have the name"),
        ("name: b", "name: B", "lower-case"),
        ("static://b", "static://a", "two machines have the providerID"),
        ("state: removed", "addresses: [{type: InternalIP, address: 192.0.2.11}]", "both have the address"),
        ("192.0.2.11", "192.0.2", "not a valid InternalIP"),
        ("InternalIP", "Internal", "the type \"Internal\""),
        ("198.51.100.20", "192.0.2.0/24", "an address of the machine \"a\""),
        ("198.51.100.20", "198.51.100.20/8", "is not like"),
        ("-198.51.100.12", "-198.51.100.9", "is not like"),
        (FILE, "\n", "is empty"),
        (FILE, "machines:\n...\n", "no machines and no pools"),
    ];
    for (old, new, expected) in cases {
        let message = CloudConfig::parse(&FILE.replace(old, new)).unwrap_err();
        assert!(message.contains(expected), "{new}: {message}");
    }
    assert!(CloudConfig::parse(&format!("{FILE}{FILE}")).is_err());
}
