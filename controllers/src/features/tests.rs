use super::*;

fn on_in(gates: FeatureGates, version: KubernetesVersion) -> Vec<&'static str> {
    Gate::ALL.iter().filter(|gate| gates.at(version).has(**gate)).map(|gate| gate.name()).collect()
}

#[test]
fn the_version_decides_unless_a_flag_does() {
    let (usual, v1) = (FeatureGates::default(), KubernetesVersion::v1);
    for version in [KubernetesVersion::default(), v1(31), v1(34).patch(3)] {
        assert_eq!(on_in(usual, version), ["HPAConfigurableTolerance"]);
    }
    assert_eq!(on_in(usual, v1(38).patch(0)), on_in(usual, v1(37).patch(0)));
    let reverted = [v1(35).patch(0), v1(35).patch(3), v1(35).patch(4), v1(36).patch(0), v1(37).patch(0)];
    assert_eq!(
        reverted.map(|it| usual.at(it).has(Gate::MaxUnavailableStatefulSet)),
        [true, true, false, false, true]
    );

    let given = [("DRADeviceTaints", false), ("GenericWorkload", true)].into();
    let (gates, warnings) = FeatureGates::new(Some(v1(36)), &given).unwrap();
    let has = |gate| [v1(31), v1(37)].map(|version| gates.at(version).has(gate));
    assert_eq!([Gate::ComponentFlagz, Gate::GenericWorkload].map(has), [[true; 2]; 2]);
    assert_eq!([Gate::DRADeviceTaints, Gate::HPAGeneration].map(has), [[false; 2]; 2]);
    assert!(warnings.is_empty());
}

#[test]
fn each_gate_is_in_one_list() {
    let lists = [other_gates::ON, other_gates::OFF, other_gates::ALWAYS, other_gates::UNRELATED];
    let mut names = Vec::from_iter(lists.iter().flat_map(|list| list.split_whitespace()));
    names.extend(Gate::ALL.iter().map(|gate| gate.name()));
    names.sort_unstable();
    assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    assert!(Gate::ALL.len() <= 64);
}

#[test]
fn the_manual_has_each_gate_as_the_tables_do() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/versions.md")).unwrap();
    assert!(page.contains(&format!("Kubernetes {OLDEST} to {NEWEST}")));
    for gate in Gate::ALL {
        let since = gate.default_since().map_or("Off".into(), |since| since.to_string());
        let row = format!("| `{}` | {since} |", gate.name());
        assert!(page.contains(&row), "docs/versions.md lacks {row}");
    }
    let fixed = [("`true`", other_gates::ON), ("`false`", other_gates::OFF), ("Either", other_gates::ALWAYS)];
    for (value, list) in fixed {
        let gates = Vec::from_iter(list.split_whitespace().map(|gate| format!("`{gate}`"))).join(", ");
        assert!(
            page.contains(&format!("| {value} | {gates} |")),
            "docs/versions.md lacks | {value} | {gates} |"
        );
    }
}
