//! ServiceAccounts.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use shoal_actors::protobuf::Schema;
use shoal_actors::{Kind, Name, Resource, SharedList, Slim};

/// A ServiceAccount.
#[derive(Debug, Deserialize)]
pub struct ServiceAccount {
    #[serde(default)]
    secrets: SharedList<Reference>,
}

#[derive(Debug, PartialEq, Eq, Hash, Deserialize)]
struct Reference {
    #[serde(default)]
    name: Name,
}

impl ServiceAccount {
    /// Whether its `secrets` name this one.
    pub fn lists(&self, secret: &str) -> bool {
        self.secrets.iter().any(|it| it.name == secret)
    }
}

impl Kind for ServiceAccount {
    type Keep = Slim;
    const PROTOBUF: Option<Schema> = Some(super::schemas::SERVICE_ACCOUNT);

    fn resource() -> Resource {
        Resource::of::<core::ServiceAccount>()
    }
}
