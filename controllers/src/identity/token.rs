//! Fills the Secrets that ask for a ServiceAccount's token, and deletes those whose account is gone.
//!
//! The counterpart of KCM's `serviceaccount-token-controller`, which also acts as the manager's own user.
//! Unlike KCM, it reads the account live before it issues a token, and a deleted Secret before it takes it off the
//! account's list.

use std::marker::PhantomData;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use shoal_actors::{
    Absent, Cache, Controller, ControllerDefinition, Deletion, Error, Key, Kind, Lookup, Meta, Name, Object,
    Reader, ReconcileRequest, Resource, Uid, Verb, Whole, Writer,
};

use super::SigningKey;
use crate::Settings;
use crate::views::secret::{ACCOUNT_UID, OF_ACCOUNT, Secret, account_name, belongs_to, digest};
use crate::views::service_account::ServiceAccount;

pub fn definition(settings: &Settings) -> Option<ControllerDefinition> {
    let key = settings.identity.token_key.clone()?;
    let ca = settings.root_ca.as_ref().map(|bundle| BASE64_STANDARD.encode(bundle));
    let definition = ControllerDefinition::new("serviceaccount-token-controller", move |setup| {
        setup.requires::<Secret>(&[Verb::GET, Verb::UPDATE, Verb::DELETE]);
        setup.requires::<ServiceAccount>(&[Verb::GET, Verb::UPDATE]);
        let secrets = setup.watches::<Secret>(|change, keys| {
            let Some(token) = change.sides().last().filter(|it| it.is_token()) else { return };
            keys.push(if change.new.is_some() { token.meta.key() } else { deleted_token_key(&token.meta) });
        });
        let tokens = secrets.clone();
        let accounts = setup.watches::<ServiceAccount>(move |change, keys| {
            if let (Some(account), None) | (None, Some(account)) = (change.old, change.new) {
                let account = format!("{}/{}", account.meta.namespace, account.meta.name);
                keys.extend(tokens.find(&OF_ACCOUNT, &account).iter().map(|it| it.meta.key()));
            }
        });
        ServiceAccountTokens { secrets, accounts, key, ca }
    });
    Some(definition.without_account())
}

/// The key under which a deleted token is reconciled. It carries the account's name and UID, because the Secret is no
/// longer there to be read.
pub(super) fn deleted_token_key(token: &Meta) -> Key {
    let uid = token.annotations.get(ACCOUNT_UID).unwrap_or_default();
    let name = format!("{}/{}/{uid}", token.name, account_name(token));
    Key::new(&token.resource, &token.namespace, &name.into())
}

/// An object that is read whole for one write, and never cached.
#[derive(Debug, Deserialize)]
#[serde(bound = "")]
struct Uncached<K> {
    #[serde(skip)]
    kind: PhantomData<K>,
}

impl<K: Kind> Kind for Uncached<K> {
    type Keep = Whole;

    fn resource() -> Resource {
        K::resource()
    }
}

pub(super) struct ServiceAccountTokens {
    pub secrets: Cache<Secret>,
    pub accounts: Cache<ServiceAccount>,
    pub key: SigningKey,
    /// In base64.
    pub ca: Option<String>,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Fill the Secret, or delete it if a live read finds no account.
    Sync(Meta),
    /// Take a Secret off the account's list, if a live read does not find it.
    RemoveReference(Meta, Name),
}

impl ServiceAccountTokens {
    fn plan_reference_removal(&self, key: &Key) -> Option<Step> {
        let (secret, rest) = key.name.split_once('/')?;
        let (name, uid) = rest.split_once('/')?;
        let account = self.accounts.get(&key.namespace, &name.into())?;
        let gone = self.secrets.get(&key.namespace, &secret.into()).is_none();
        let listed = (uid.is_empty() || account.meta.uid == uid) && account.lists(secret);
        (gone && listed).then(|| Step::RemoveReference(account.meta.clone(), secret.into()))
    }

    /// The account that a token is for, as it is now.
    async fn account_of(&self, token: &Meta, live: &Reader) -> Result<Lookup<Meta>, Error> {
        let (namespace, name) = (&token.namespace, account_name(token));
        // An annotation that is not a valid name must not be put into a URL path.
        if matches!(name, "" | "." | "..") || name.contains(['/', '%']) {
            let accounts = live.list_now(&self.accounts, namespace, "").await?;
            let absent = accounts.none(|account| account.meta.name == name);
            return absent
                .map(Lookup::Absent)
                .ok_or_else(|| Error::new(format!("cannot read the account {name:?}")));
        }
        let uid = token.annotations.get(ACCOUNT_UID).filter(|uid| !uid.is_empty()).map(Uid::from);
        Ok(live.lookup_metadata(self.accounts.resource(), namespace, &name.into(), uid.as_ref()).await?)
    }

    async fn sync(&self, token: &Meta, writer: &Writer) -> Result<(), Error> {
        let (live, namespace, name) = (writer.live(), &token.namespace, account_name(token));
        let account = match self.account_of(token, live).await? {
            Lookup::Found(account) => account,
            Lookup::Absent(account) => return delete_token(token, &account, writer).await,
        };
        let secret = live.get::<Uncached<Secret>>(namespace, &token.name).await?;
        // A newer version triggers another reconcile.
        let Some(secret) = secret.filter(|it| it.meta.revision == token.revision) else { return Ok(()) };
        let issued = self.key.token(&json!({
            "iss": "kubernetes/serviceaccount",
            "sub": format!("system:serviceaccount:{namespace}:{name}"),
            "kubernetes.io/serviceaccount/namespace": namespace,
            "kubernetes.io/serviceaccount/secret.name": token.name,
            "kubernetes.io/serviceaccount/service-account.name": name,
            "kubernetes.io/serviceaccount/service-account.uid": account.uid,
        }))?;
        let fill = |secret: &mut serde_json::Value| {
            for (field, value) in [("token", issued.as_str()), ("namespace", namespace.as_str())] {
                if secret["data"][field].as_str().is_none_or(str::is_empty) {
                    secret["data"][field] = BASE64_STANDARD.encode(value).into();
                }
            }
            if let Some(ca) = &self.ca {
                secret["data"]["ca.crt"] = ca.as_str().into();
            }
            secret["metadata"]["annotations"][ACCOUNT_UID] = account.uid.as_str().into();
        };
        writer.because(format!("it is to hold a token of {}", account.key())).update(&secret, fill).await?;
        Ok(())
    }
}

async fn delete_token(token: &Meta, account: &Absent, writer: &Writer) -> Result<(), Error> {
    writer
        .because(format!("its account is gone: {account}"))
        .delete(token, Deletion::default().if_unchanged())
        .await?;
    Ok(())
}

async fn remove_from_list(
    account: &Object<Uncached<ServiceAccount>>,
    (secret, absent): (&Name, &Absent),
    writer: &Writer,
) -> Result<(), Error> {
    let remove = |account: &mut serde_json::Value| {
        if let Some(list) = account.get_mut("secrets").and_then(|it| it.as_array_mut()) {
            list.retain(|it| it["name"] != secret.as_str());
        }
    };
    writer.because(format!("it lists a token that is gone: {absent}")).update(account, remove).await?;
    Ok(())
}

impl Controller for ServiceAccountTokens {
    type Facts = ();
    type Plan = Option<Step>;

    fn plan(&self, request: &ReconcileRequest, (): ()) -> Result<Self::Plan, Error> {
        let Some(secret) = self.secrets.at(&request.key) else {
            return Ok(self.plan_reference_removal(&request.key));
        };
        let Secret::Token { filled, ca } = **secret else { return Ok(None) };
        let account = self.accounts.get(&request.key.namespace, &account_name(&secret.meta).into());
        let due = if account.is_some_and(|account| belongs_to(&secret.meta, &account.meta)) {
            !filled || self.ca.as_ref().is_some_and(|wanted| digest(wanted) != ca)
        } else {
            !secret.meta.is_terminating()
        };
        Ok(due.then(|| Step::Sync(secret.meta.clone())))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        match plan {
            Some(Step::Sync(token)) => self.sync(&token, writer).await?,
            Some(Step::RemoveReference(account, secret)) => {
                let (live, namespace) = (writer.live(), &account.namespace);
                let current = live.get::<Uncached<ServiceAccount>>(namespace, &account.name).await?;
                let Some(current) = current.filter(|it| it.meta.uid == account.uid) else { return Ok(()) };
                // It may have been made again, which the cache does not show yet.
                if let Some(absent) =
                    live.lookup_metadata(self.secrets.resource(), namespace, &secret, None).await?.absent()
                {
                    remove_from_list(&current, (&secret, &absent), writer).await?;
                }
            }
            None => {}
        }
        Ok(())
    }
}
