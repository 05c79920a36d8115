//! Gives every active namespace its `default` ServiceAccount, without which pods are refused there.
//!
//! The counterpart of KCM's `serviceaccount-controller`, with no deliberate difference.

use serde_json::json;
use shoal_actors::{
    Cache, Controller, ControllerDefinition, Error, Key, Kind, Namespace, ReconcileRequest, Verb, Writer,
};

use crate::views::namespace::NamespaceView;
use crate::views::service_account::ServiceAccount;

const DEFAULT: &str = "default";

pub fn definition() -> ControllerDefinition {
    ControllerDefinition::new("serviceaccount-controller", |setup| {
        setup.requires::<ServiceAccount>(&[Verb::CREATE]);
        let namespaces = NamespaceView::resource();
        let accounts = setup.watches::<ServiceAccount>(move |change, keys| {
            if let Some(gone) = change.old.filter(|old| change.new.is_none() && old.meta.name == DEFAULT) {
                keys.push(Key::new(&namespaces, &Namespace::default(), &gone.meta.namespace.as_str().into()));
            }
        });
        DefaultAccounts { namespaces: setup.reconciles(), accounts }
    })
    .account("service-account-controller")
}

struct DefaultAccounts {
    namespaces: Cache<NamespaceView>,
    accounts: Cache<ServiceAccount>,
}

impl Controller for DefaultAccounts {
    type Facts = ();
    /// The namespace that lacks its account.
    type Plan = Option<Namespace>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let active = self.namespaces.at(&request.key).is_some_and(|it| !it.meta.is_terminating());
        let namespace = Namespace::from(request.key.name.as_str());
        Ok((active && self.accounts.get(&namespace, &DEFAULT.into()).is_none()).then_some(namespace))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        if let Some(namespace) = plan {
            writer
                .because("every namespace needs a default ServiceAccount")
                .create::<ServiceAccount>(&namespace, json!({"metadata": {"name": DEFAULT}}))
                .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{object, time};

    #[test]
    fn only_an_active_namespace_without_the_account_gets_one() {
        let cases = [
            // The namespace's deletion time, its one account, and whether `default` is created.
            (None, "builder", true),
            (None, "default", false),
            (Some(time(0)), "builder", false),
        ];
        for (deleted, account, expected) in cases {
            let namespace =
                object::<NamespaceView>(json!({"metadata": {"name": "shop", "deletionTimestamp": deleted}}));
            let request = ReconcileRequest::new(namespace.meta.key(), time(0));
            let controller = DefaultAccounts {
                namespaces: Cache::from_iter([namespace]),
                accounts: Cache::from_iter([object(
                    json!({"metadata": {"namespace": "shop", "name": account}}),
                )]),
            };
            assert_eq!(controller.plan(&request, ()).unwrap().is_some(), expected, "{deleted:?} {account}");
        }
    }
}
