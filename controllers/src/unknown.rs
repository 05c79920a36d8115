//! Values that are newer than this code.
//!
//! Such a value is never a reason to evict, delete or detach. Where one of the known values is safe to assume, the plan
//! assumes it. Where none is, the reconcile fails with one of these errors, and the object is left as it is.

use shoal_actors::{Error, Kind, Object, Selector};

fn error(what: &str) -> Error {
    Error::new(format!("{what} is newer than this shoal, so the object is left alone; upgrade shoal"))
        .terminal()
}

/// Fails unless the value of that field is empty or one of `known`.
pub fn check_value(field: &str, value: &str, known: &[&str]) -> Result<(), Error> {
    if value.is_empty() || known.contains(&value) {
        Ok(())
    } else {
        Err(error(&format!("the value {value:?} of {field}")))
    }
}

/// Fails if a workload's selector cannot be evaluated. The workload would let go of all its pods, and make new ones.
pub fn check_selector<K: Kind>(workload: &Object<K>) -> Result<(), Error> {
    if workload.selector().is_none_or(Selector::is_understood) {
        Ok(())
    } else {
        Err(error("an operator in spec.selector"))
    }
}
