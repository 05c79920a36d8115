use super::file::Inventory;
use crate::cloud::MachineState;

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
    let plain = Inventory::parse(FILE).unwrap();
    let pools: Vec<_> = plain.pools.iter().map(ToString::to_string).collect();
    assert_eq!(pools, ["198.51.100.10/31", "198.51.100.12/32", "198.51.100.20/32", "2001:db8::/112"]);
    assert_eq!(plain.machine("a", None).unwrap().zone.as_deref(), Some("1"));
    let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
    for text in [windows, FILE.replace('\n', "\r"), format!("---\n{FILE}\n# End.\n"), FILE.trim_end().into()]
    {
        assert_eq!(Inventory::parse(&text).as_ref(), Ok(&plain), "{text:?}");
    }
}

#[test]
fn no_part_of_a_file_passes_for_the_whole() {
    for length in 0..FILE.trim_end().len() {
        assert!(Inventory::parse(&FILE[..length]).is_err(), "{length}");
    }
}

#[test]
fn a_machine_answers_only_to_its_name_and_its_id() {
    let inventory = Inventory::parse(FILE).unwrap();
    let state = |node, id| inventory.machine(node, Some(id)).map(|machine| machine.state);
    assert_eq!(state("b", "static://b"), Some(MachineState::Removed));
    assert_eq!((state("a", "static://b"), state("b", "static://a")), (None, None));
}

#[test]
fn faults_are_named() {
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
        ("...", "", "half-written"),
        (FILE, "\n", "is empty"),
        (FILE, "machines:\n...\n", "no machines and no pools"),
    ];
    for (old, new, expected) in cases {
        let message = Inventory::parse(&FILE.replace(old, new)).unwrap_err();
        assert!(message.contains(expected), "{new}: {message}");
    }
    assert!(Inventory::parse(&format!("{FILE}{FILE}")).is_err());
}
