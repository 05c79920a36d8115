use super::ranges::PodRangesError;
use super::*;
use crate::nodes::node_key;
use crate::nodes::testing::node;
use crate::testing::{object, time};

fn nets(text: &str) -> Vec<IpNet> {
    text.split_whitespace().map(|it| it.parse().unwrap()).collect()
}

#[test]
fn free_blocks_touch_nothing_that_is_used() {
    let cases = [
        // The pool, the mask, what is used, the last block given, and the first three free ones.
        ("10.0.0.9/22", 24, "", "", "10.0.0.0/24 10.0.1.0/24 10.0.2.0/24"),
        ("10.0.0.0/22", 24, "10.0.0.0/23 10.0.0.0/24 10.0.3.128/25 ::/0", "", "10.0.2.0/24"),
        ("10.0.0.0/22", 24, "10.0.0.0/8", "", ""),
        ("10.0.0.0/22", 24, "10.0.0.0/24 11.0.0.0/24", "10.0.2.0/24", "10.0.3.0/24 10.0.1.0/24 10.0.2.0/24"),
        ("10.0.0.0/23", 24, "", "10.0.1.0/24", "10.0.0.0/24 10.0.1.0/24"),
        ("255.255.255.254/31", 32, "255.255.255.255/32", "", "255.255.255.254/32"),
        ("fd00::/8", 64, "fd00::/9", "", "fd80::/64 fd80:0:0:1::/64 fd80:0:0:2::/64"),
        ("::/0", 128, "8000::/1 ::/127", "", "::2/128 ::3/128 ::4/128"),
        ("::/0", 0, "", "", "::/0"),
    ];
    for (range, mask, used, last, expected) in cases {
        let pool = PodRanges::new(&[(nets(range)[0], mask)], &[]).unwrap().pools[0];
        let free: Vec<_> = pool.free(&nets(used), nets(last).first()).take(3).collect();
        assert_eq!(free, nets(expected), "{range} {used} {last}");
    }
}

#[test]
fn ranges_that_cannot_be_cut_are_refused() {
    let range = nets("10.0.0.0/16")[0];
    assert_eq!(PodRanges::new(&[], &[]), Err(PodRangesError::Families));
    assert_eq!(PodRanges::new(&[(range, 24); 2], &[]), Err(PodRangesError::Families));
    for mask in [15, 33] {
        assert_eq!(PodRanges::new(&[(range, mask)], &[]), Err(PodRangesError::Mask { range, mask }));
    }
}

#[test]
fn reservations_hold_until_their_node_shows_them_or_is_gone() {
    let [v4, v6] = nets("10.0.0.0/21 fd00::/56")[..] else { unreachable!() };
    let blank = |name| node(name, "True", json!({}));
    let services = json!({"metadata": {"name": "extra"}, "spec": {"cidrs": ["10.0.4.0/23"]}});
    let ipam = NodeIpam {
        ranges: PodRanges::new(&[(v4, 24), (v6, 64)], &nets("10.0.6.0/23")).unwrap(),
        nodes: Cache::from_iter([
            blank("a"),
            blank("b"),
            blank("c"),
            blank("promised"),
            node("leaving", "True", json!({"metadata": {"deletionTimestamp": time(0)}})),
            node("served", "True", json!({"spec": {"podCIDRs": ["10.0.0.0/24", "fd00::/64"]}})),
        ]),
        services: Cache::from_iter([object(services)]),
    };
    let reserved = [
        ("served", "10.0.0.0/24 fd00::/64"),
        ("promised", "10.0.1.0/24 fd00:0:0:1::/64"),
        ("gone", "10.0.2.0/24 fd00:0:0:2::/64"),
    ];
    let allocations = Allocations {
        reserved: reserved.map(|(it, ranges)| (it.into(), nets(ranges))).into(),
        last: nets(reserved[2].1),
    };
    let request = ReconcileRequest::new(node_key(""), time(0));
    let plan_of = |allocations, gone| {
        ipam.plan(&request, Some((LeaseRecord::new("test", allocations), gone))).unwrap().unwrap()
    };
    let unconfirmed = plan_of(allocations.clone(), DeletedHolders::new()).allocations.reserved;
    assert_eq!(unconfirmed[&Uid::from("gone")], nets(reserved[2].1), "the cache alone frees nothing");
    let plan = plan_of(allocations, [("gone".into(), shoal_actors::Absent::assumed())].into());
    let expected = [("a", "10.0.3.0/24 fd00:0:0:3::/64"), ("b", "10.0.2.0/24 fd00:0:0:4::/64"), reserved[1]];
    let expected = BTreeMap::from(expected.map(|(it, ranges)| (Uid::from(it), nets(ranges))));
    assert_eq!(plan.allocations.reserved, expected);
    assert_eq!(
        BTreeMap::from_iter(plan.assign.into_iter().map(|(it, ranges)| (it.meta.uid.clone(), ranges))),
        expected
    );
    assert_eq!(plan.unserved, [blank("c")]);
    let again = plan_of(plan.allocations.clone(), DeletedHolders::new());
    assert_eq!(again.allocations, plan.allocations, "a successor gives the same ranges");
}

/// Every later version must read this record, and write one that this version reads.
#[test]
fn the_golden_record_round_trips() {
    let text = include_str!("../../../tests/golden/pod-ranges.json").trim_end();
    let (node, ranges) = ("6f1c2d3e-0000-4000-8000-000000000002", nets("10.244.7.0/24 fd00:244:0:7::/64"));
    let allocations = Allocations { reserved: [(node.into(), ranges.clone())].into(), last: ranges };
    assert_eq!(serde_json::from_str::<Allocations>(text).unwrap(), allocations);
    assert_eq!(serde_json::to_string(&allocations).unwrap(), text);
}
