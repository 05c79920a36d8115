//! Makes random objects from Kubernetes' OpenAPI schemas. It knows nothing of the views or of protobuf.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

/// Values that mean something to a view, by the name of their field.
const WORDS: &[(&str, &[&str])] = &[
    ("phase", &["Pending", "Running", "Succeeded", "Failed"]),
    ("status", &["True", "False"]),
    ("ip", &["192.0.2.1", "2001:db8::1"]),
    ("ipFamilies", &["IPv4", "IPv6"]),
    ("kind", &["Managed"]),
    ("type", &["kubernetes.io/service-account-token", "bootstrap.kubernetes.io/token"]),
];
/// Keys of maps, of which most mean something to a view too.
const KEYS: &[&str] = &["cpu", "token", "namespace", "ca.crt", "expiration", "é", ""];

pub struct Generator {
    random: StdRng,
    root: Value,
    annotations: &'static [&'static str],
}

impl Generator {
    pub fn new<T: schemars::JsonSchema>(seed: u64, annotations: &'static [&'static str]) -> Self {
        Self { random: StdRng::seed_from_u64(seed), root: schemars::schema_for!(T).to_value(), annotations }
    }

    pub fn object(&mut self) -> Value {
        let root = self.root["properties"].clone();
        let fields = root.as_object().into_iter().flatten();
        Value::from_iter(fields.map(|(name, schema)| (name.clone(), self.value(name, schema))))
    }

    fn value(&mut self, field: &str, schema: &Value) -> Value {
        if let Some(path) = schema["$ref"].as_str() {
            let time =
                jiff::Timestamp::from_microsecond(self.random.random_range(-1 << 50..1 << 52)).unwrap();
            return match path.rsplit('.').next().unwrap() {
                "Time" => format!("{time:.0}").into(),
                "MicroTime" => format!("{time:.6}").into(),
                "Quantity" => self.pick(&["0", "250m", "1.5", "2Gi", "1e3", "-4"]).into(),
                "IntOrString" => self.pick(&[json!(0), json!(8080), json!("http")]),
                _ => self.value(field, &self.root.pointer(&path[1..]).unwrap().clone()),
            };
        }
        let length = self.random.random_range(if field == "volumes" { 0..16 } else { 0..4 });
        match (schema["type"].as_str().unwrap(), schema["format"].as_str()) {
            ("boolean", _) => self.random.random::<bool>().into(),
            ("integer", Some("int32")) => self.pick(&[0, 1, 300, -1, i32::MAX]).into(),
            ("integer", _) => self.pick(&[0, 1, 300, -1, i64::MIN]).into(),
            ("string", Some("byte")) => self.pick(&["", "AP8=", "MjAzMC0wMS0wMVQwMDowMDowMFo="]).into(),
            ("string", _) => self.text(field).into(),
            ("array", _) => (0..length).map(|_| self.value(field, &schema["items"])).collect(),
            _ if schema["additionalProperties"].is_object() => {
                let keys = [KEYS, self.annotations].concat();
                let entry = |_| (self.pick(&keys), self.value(field, &schema["additionalProperties"]));
                (0..length * 2).map(entry).collect()
            }
            _ => {
                let mut fields = Vec::from_iter(schema["properties"].as_object().into_iter().flatten());
                if field == "volumes" {
                    // A volume has one source. Of several, a view would show only the first.
                    let (source, _) = self.pick(&fields);
                    fields.retain(|(name, _)| *name == source || *name == "name");
                } else {
                    let density = self.pick(&[0.5, 0.9]);
                    fields.retain(|_| self.random.random_bool(density));
                }
                let mut object = Value::from_iter(
                    fields.into_iter().map(|(name, it)| (name.clone(), self.value(name, it))),
                );
                if let ("volumeClaimTemplate", Some(Value::Object(metadata))) =
                    (field, object.get_mut("metadata"))
                {
                    // The API server accepts no others there.
                    metadata.retain(|name, _| name == "labels" || name == "annotations");
                }
                object
            }
        }
    }

    fn text(&mut self, field: &str) -> String {
        let words = WORDS.iter().find(|(name, _)| *name == field).map(|(_, words)| *words);
        match (self.random.random_range(0..10), words) {
            (0, _) => String::new(),
            (2.., Some(words)) => self.pick(words).into(),
            _ => format!("\"é\n{}", self.random.random::<u16>()),
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }
}
