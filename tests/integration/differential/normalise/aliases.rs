//! Stable stand-ins for generated names, hashes, UIDs, addresses and times, wherever in a text they occur.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use serde_json::Value;
use shoal_harness::name;

use super::{items, text};

/// The characters of a generated name's last five.
const RANDOM: &str = "bcdfghjklmnpqrstvwxz2456789";
const TOKEN_VOLUME: &str = "kube-api-access-";

enum Alias {
    Fixed(String),
    /// The generated name of the object at that index.
    Name(usize),
    /// Something that belongs to the object at that index, such as its `uid`.
    Of(&'static str, usize),
}

pub struct Aliases<'a> {
    objects: &'a [&'a Value],
    words: HashMap<&'a str, Alias>,
    /// What tells an object from others whose names were generated from the same prefix.
    numbers: HashMap<usize, usize>,
}

impl<'a> Aliases<'a> {
    pub fn new(objects: &'a [&'a Value]) -> Self {
        let mut words = HashMap::new();
        for (index, object) in objects.iter().enumerate() {
            let (meta, spec) = (&object["metadata"], &object["spec"]);
            words.insert(text(&meta["uid"]), Alias::Of("uid", index));
            if prefix(object).is_some() {
                words.insert(name(object), Alias::Name(index));
            }
            let pod_ips = items(&object["status"]["podIPs"]).iter().map(|it| text(&it["ip"]));
            for ip in pod_ips.chain(items(&spec["clusterIPs"]).iter().map(text)).filter(|ip| *ip != "None") {
                let alias = match spec["hostNetwork"] == true {
                    true => Alias::Fixed("<a node's IP>".into()),
                    false => Alias::Of(if ip.contains(':') { "IPv6" } else { "IPv4" }, index),
                };
                words.insert(ip, alias);
            }
            for volume in items(&spec["volumes"]).iter().map(|it| text(&it["name"])) {
                if volume.starts_with(TOKEN_VOLUME) {
                    words.insert(volume, Alias::Fixed(format!("{TOKEN_VOLUME}<random>")));
                }
            }
            if let Some((hash, template)) = revision(object) {
                let mut digest = DefaultHasher::new();
                template.to_string().replace(hash, "").hash(&mut digest);
                words.insert(hash, Alias::Fixed(format!("<template {:04x}>", digest.finish() as u16)));
            }
        }
        // Pods can outlive the revision that explains their hash.
        for labels in objects.iter().map(|object| &object["metadata"]["labels"]) {
            for label in ["pod-template-hash", "controller-revision-hash"] {
                let hash = text(&labels[label]).rsplit('-').next().unwrap_or_default();
                words.entry(hash).or_insert_with(|| Alias::Fixed("<template gone>".into()));
            }
        }
        words.remove("");
        Self { objects, words, numbers: HashMap::new() }
    }

    pub fn is_generated(&self, index: usize) -> bool {
        prefix(self.objects[index]).is_some()
    }

    /// Numbers the generated names of each prefix in this order.
    pub fn number(&mut self, order: Vec<usize>) {
        let mut counts = BTreeMap::new();
        for index in order {
            // Without a number yet, the title stands for the prefix.
            let count = counts.entry(self.title(index)).or_insert(0);
            *count += 1;
            self.numbers.insert(index, *count);
        }
    }

    /// `Kind namespace/name`.
    pub fn title(&self, index: usize) -> String {
        let object = self.objects[index];
        let (kind, namespace) = (text(&object["kind"]), text(&object["metadata"]["namespace"]));
        format!("{kind} {namespace}{}{}", if namespace.is_empty() { "" } else { "/" }, self.name(index))
    }

    fn name(&self, index: usize) -> String {
        let object = self.objects[index];
        match prefix(object) {
            Some(prefix) => {
                let number = self.numbers.get(&index).unwrap_or(&0);
                format!("{}<{number}>", self.rewrite(prefix, &mut BTreeSet::new()))
            }
            None => self.rewrite(name(object), &mut BTreeSet::new()),
        }
    }

    /// Replaces whole words only, the longest first, and notes the objects that they stand for.
    pub fn rewrite(&self, text: &str, mentioned: &mut BTreeSet<usize>) -> String {
        let bytes = text.as_bytes();
        let in_word = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_alphanumeric);
        let ends: Vec<_> = (1..=text.len()).filter(|&at| in_word(at - 1) && !in_word(at)).collect();
        let (mut result, mut done) = (String::new(), 0);
        for start in (0..text.len()).filter(|&at| in_word(at) && (at == 0 || !in_word(at - 1))) {
            if start < done {
                continue;
            }
            let reach = &ends[ends.partition_point(|&end| end <= start)..];
            let mut candidates = reach[..reach.partition_point(|&end| end <= start + 253)].iter().rev();
            if let Some((end, alias)) =
                candidates.find_map(|&end| Some((end, self.alias(&text[start..end], mentioned)?)))
            {
                result.extend([&text[done..start], &alias]);
                done = end;
            }
        }
        result + &text[done..]
    }

    fn alias(&self, word: &str, mentioned: &mut BTreeSet<usize>) -> Option<String> {
        let shaped =
            |marks: &[(usize, u8)]| marks.iter().all(|(at, mark)| word.as_bytes().get(*at) == Some(mark));
        match self.words.get(word) {
            Some(Alias::Fixed(alias)) => Some(alias.clone()),
            Some(&Alias::Name(index)) => {
                mentioned.insert(index);
                Some(self.name(index))
            }
            Some(&Alias::Of(what, index)) => {
                mentioned.insert(index);
                Some(format!("<{what} of {} {}>", text(&self.objects[index]["kind"]), self.name(index)))
            }
            None if word.len() == 36 && shaped(&[(8, b'-'), (13, b'-'), (18, b'-'), (23, b'-')]) => word
                .chars()
                .all(|c| c == '-' || c.is_ascii_hexdigit())
                .then(|| "<uid of nothing here>".into()),
            None if shaped(&[(4, b'-'), (10, b'T')]) => {
                word.parse::<Timestamp>().ok().map(|_| "<time>".into())
            }
            None => None,
        }
    }
}

/// What comes before the part of an object's name that chance or the clock chose.
fn prefix(object: &Value) -> Option<&str> {
    let (name, meta) = (name(object), &object["metadata"]);
    if object["kind"] == "Job"
        && meta["annotations"]["batch.kubernetes.io/cronjob-scheduled-timestamp"].is_string()
    {
        return Some(name.trim_end_matches(|c: char| c.is_ascii_digit())).filter(|prefix| *prefix != name);
    }
    let (prefix, suffix) = name.split_at_checked(name.len().checked_sub(5)?)?;
    let asked = meta["generateName"].as_str()?;
    // A long prefix is cut short.
    let fits = asked == prefix || (name.len() == 63 && asked.starts_with(prefix));
    (fits && suffix.chars().all(|c| RANDOM.contains(c))).then_some(prefix)
}

/// The hash that names a revision, and the template that it stands for.
fn revision(object: &Value) -> Option<(&str, &Value)> {
    let labels = &object["metadata"]["labels"];
    match text(&object["kind"]) {
        "ReplicaSet" => Some((labels["pod-template-hash"].as_str()?, &object["spec"]["template"])),
        "ControllerRevision" => {
            let hash = labels["controller.kubernetes.io/hash"].as_str();
            Some((hash.or(labels["controller-revision-hash"].as_str())?, &object["data"]))
        }
        _ => None,
    }
}
