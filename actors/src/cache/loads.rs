//! Which namespaces a simulation has read into a cache.
//!
//! A simulation reads objects only once they are needed, and cannot know what a user's plan will look up. So a lookup in
//! a namespace that has not been read fails, and asks for it.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::object::Namespace;

/// How far the reading of one namespace has come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LoadState {
    Wanted,
    Loaded,
    Unreadable,
}

/// The empty namespace stands for all of them, and for the cluster scope.
#[derive(Default)]
pub(crate) struct Loads(Mutex<HashMap<Namespace, LoadState>>);

impl Loads {
    /// The state of `namespace`, which becomes wanted if it has none.
    pub fn request(&self, namespace: &Namespace) -> LoadState {
        let mut states = self.0.lock();
        match states.get(&Namespace::default()) {
            Some(LoadState::Loaded) => LoadState::Loaded,
            _ => *states.entry(namespace.clone()).or_insert(LoadState::Wanted),
        }
    }

    pub fn wanted(&self) -> Vec<Namespace> {
        self.0
            .lock()
            .iter()
            .filter(|(_, state)| **state == LoadState::Wanted)
            .map(|it| it.0.clone())
            .collect()
    }

    pub fn set(&self, namespace: Namespace, state: LoadState) {
        self.0.lock().insert(namespace, state);
    }
}
