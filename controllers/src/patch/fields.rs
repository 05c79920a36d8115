//! Sets and removes single fields in an object's JSON, for an update.

use serde_json::Value;

/// Sets a field of an object's JSON or of a part of it. `None` removes the field.
pub fn set_field(json: &mut Value, field: &str, value: Option<Value>) {
    match (value, json.as_object_mut()) {
        (Some(value), _) => json[field] = value,
        (None, Some(fields)) => drop(fields.remove(field)),
        (None, None) => {}
    }
}

/// Sets an annotation. `None` removes it.
pub fn set_annotation(object: &mut Value, key: &str, value: Option<&str>) {
    if value.is_some() || object["metadata"]["annotations"].is_object() {
        set_field(&mut object["metadata"]["annotations"], key, value.map(Value::from));
    }
}
