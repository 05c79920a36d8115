//! Resolves a reference to a kind, as Kubernetes' REST mapper does.

use super::{Discovery, ServedResource};
use crate::object::Text;

impl Discovery {
    /// Every served version of the kind that a reference names, the preferred one first.
    ///
    /// Use it for a kind that a user wrote, as in an owner reference or a `scaleTargetRef`. The group must match
    /// exactly, and the empty one is the core group. The kind may be spelled as it is served or all in lower
    /// case, so `statefulset` names a StatefulSet and `Statefulset` names nothing.
    pub fn resolve(&self, group: &str, kind: &Text) -> &[ServedResource] {
        let exact = self.versions(group, kind);
        if !exact.is_empty() {
            return exact;
        }
        let in_group = self.resources().map(|it| &it.resource).filter(|it| *it.group() == group);
        let matching = in_group.map(|it| it.kind()).filter(|it| is_lower_case_of(kind, it));
        // Of two kinds that differ only in case, every replica must take the same.
        matching.min_by_key(|it| it.as_str()).map_or(&[], |served| self.versions(group, served))
    }
}

pub(crate) fn is_lower_case_of(spelled: &str, kind: &str) -> bool {
    spelled.bytes().eq(kind.bytes().map(|letter| letter.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kind_is_found_as_served_or_in_lower_case() {
        let resources = json!([{"resource": "statefulsets", "responseKind": {"kind": "StatefulSet"}}]);
        let versions = ["v1", "v1beta1"].map(|version| json!({"version": version, "resources": resources}));
        let apps = json!({"metadata": {"name": "apps"}, "versions": versions});
        let discovery = Discovery::new([serde_json::from_value(apps).unwrap()]);
        let cases = [
            ("apps", "StatefulSet", "apps/v1 apps/v1beta1"),
            ("apps", "statefulset", "apps/v1 apps/v1beta1"),
            ("apps", "Statefulset", ""),
            ("apps", "statefulsets", ""),
            ("Apps", "StatefulSet", ""),
            ("", "statefulset", ""),
        ];
        for (group, kind, expected) in cases {
            let found = discovery.resolve(group, &kind.into()).iter();
            let found = Vec::from_iter(found.map(|it| it.resource.api_version().as_str()));
            assert_eq!(found.join(" "), expected, "{group} {kind}");
        }
    }
}
