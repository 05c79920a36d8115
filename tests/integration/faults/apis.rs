//! The faults in which a resource leaves discovery, and the objects that must outlast them.

use std::time::Duration;

use anyhow::{Result, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use shoal_harness::{Cluster, until};
use shoal_sandbox::faults::{HiddenApis, Proxy, WatchEnd};
use tokio::time::sleep;

use super::aggregated::AggregatedApi;
use super::bystanders::Bystanders;
use super::crd::{VERSIONS, WidgetCrd, collected};

const OWNERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApiFault {
    AddVersion,
    SwitchStorage,
    RetireVersion,
    UnserveAllVersions,
    RemakeDefinition,
    FailApiService,
    UnregisterApiService,
    IncompleteDiscovery,
}

use ApiFault::*;

impl ApiFault {
    /// Only `IncompleteDiscovery` needs proxies.
    pub const ALL: &[Self] = &[
        AddVersion,
        SwitchStorage,
        RetireVersion,
        UnserveAllVersions,
        RemakeDefinition,
        FailApiService,
        UnregisterApiService,
        IncompleteDiscovery,
    ];
}

/// Two CRDs and an aggregated API, whose objects own Secrets and claims in a namespace of their own.
pub struct UnstableApis<'a> {
    cluster: &'a Cluster,
    namespace: String,
    /// Its objects are never deleted.
    lasting: WidgetCrd<'a>,
    /// It is deleted and made again, each time with one new object.
    remade: WidgetCrd<'a>,
    remakes: usize,
    gadgets: AggregatedApi<'a>,
    pub bystanders: Bystanders<'a>,
}

fn remade_owner(remakes: usize) -> String {
    format!("remade-{remakes}")
}

impl<'a> UnstableApis<'a> {
    /// The groups are named after `namespace`, which this creates.
    pub async fn start(cluster: &'a Cluster, namespace: &str) -> Result<Self> {
        cluster.namespace(namespace).await?;
        let [lasting, remade, gadgets] =
            ["lasting", "remade", "gadgets"].map(|it| format!("{it}.{namespace}.example"));
        let (lasting, remade, gadgets) = tokio::try_join!(
            WidgetCrd::define(cluster, &lasting, namespace),
            WidgetCrd::define(cluster, &remade, namespace),
            AggregatedApi::start(cluster, &gadgets, namespace),
        )?;
        for index in 0..OWNERS {
            lasting.add_owner(&format!("lasting-{index}")).await?;
        }
        remade.add_owner(&remade_owner(0)).await?;
        let mut bystanders = Bystanders::new(cluster, namespace);
        bystanders.check().await?;
        ensure!(bystanders.count() == 2 * (OWNERS + 2), "only {} objects are watched", bystanders.count());
        Ok(Self { cluster, namespace: namespace.into(), lasting, remade, remakes: 0, gadgets, bystanders })
    }

    /// Injects a fault. Returns when it is over, and every kind is served again in some version.
    pub async fn inject(&mut self, fault: ApiFault, seed: u64, proxies: &[&Proxy]) -> Result<()> {
        let random = &mut StdRng::seed_from_u64(seed);
        let length = Duration::from_millis(random.random_range(1000..5000));
        match fault {
            AddVersion => self.add_version().await?,
            SwitchStorage => {
                if self.lasting.served.len() == 1 {
                    self.add_version().await?;
                }
                self.lasting.storage = (self.lasting.storage + 1) % self.lasting.served.len();
                self.lasting.apply().await?;
            }
            RetireVersion => {
                if self.served_versions().count() == 1 {
                    self.add_version().await?;
                }
                let version = self.served_versions().choose(random).unwrap_or_default();
                self.lasting.serve(version, false).await?;
            }
            UnserveAllVersions => {
                let served = self.lasting.served.clone();
                self.lasting.served.fill(false);
                self.lasting.apply().await?;
                sleep(length * 2).await;
                self.lasting.served = served;
                self.lasting.apply().await?;
            }
            RemakeDefinition => {
                let owner = remade_owner(self.remakes);
                self.bystanders.check().await?;
                self.remade.delete().await?;
                sleep(length / 2).await;
                self.remakes += 1;
                self.remade = WidgetCrd::define(self.cluster, &self.remade.group, &self.namespace).await?;
                self.remade.add_owner(&remade_owner(self.remakes)).await?;
                self.bystanders.excuse(|bystander| bystander.app == owner);
            }
            FailApiService => {
                let _dead = self.gadgets.fail().await?;
                sleep(length).await;
                self.gadgets.register().await?;
            }
            UnregisterApiService => {
                self.gadgets.unregister().await?;
                sleep(length).await;
                self.gadgets.register().await?;
            }
            IncompleteDiscovery => {
                ensure!(!proxies.is_empty(), "this fault needs proxies");
                let unloaded =
                    [&self.lasting.group, &self.remade.group, &self.gadgets.group].map(String::clone);
                let hidden =
                    HiddenApis { unloaded: unloaded.into(), unlisted: vec!["apps".into(), "batch".into()] };
                for proxy in proxies {
                    proxy.hide(hidden.clone());
                    proxy.cut_watches(WatchEnd::Broken);
                }
                // A change of any CRD makes the replicas ask discovery.
                let touch = json!({"metadata": {"annotations": {"touched": seed.to_string()}}});
                until("an edit", async || self.cluster.patch::<Crd>("", &self.lasting.name(), &touch).await)
                    .await?;
                sleep(length).await;
                proxies.iter().for_each(|proxy| proxy.hide(HiddenApis::default()));
            }
        }
        Ok(())
    }

    /// Fails if a bystander was deleted.
    pub async fn check(&mut self) -> Result<()> {
        self.bystanders.check().await?;
        let gone = Vec::from_iter((0..self.remakes).map(remade_owner));
        self.bystanders.excuse(|bystander| gone.contains(&bystander.app));
        Ok(())
    }

    /// Waits until the dependents of the deleted CRDs' objects are collected.
    pub async fn collected(&self) -> Result<()> {
        for remakes in 0..self.remakes {
            collected(self.cluster, &self.namespace, &remade_owner(remakes)).await?;
        }
        Ok(())
    }

    /// Removes the APIs, which would slow down the other tests on this cluster.
    pub async fn stop(self) -> Result<()> {
        tokio::try_join!(self.lasting.delete(), self.remade.delete(), self.gadgets.unregister()).map(drop)
    }

    fn served_versions(&self) -> impl Iterator<Item = usize> {
        self.lasting.served.iter().enumerate().filter(|(_, served)| **served).map(|(version, _)| version)
    }

    /// Serves the next version that is not served, if there is one.
    async fn add_version(&mut self) -> Result<()> {
        let newest = self.served_versions().max().unwrap_or_default();
        let mut candidates = (1..VERSIONS.len()).map(|step| (newest + step) % VERSIONS.len());
        match candidates.find(|version| self.lasting.served.get(*version) != Some(&true)) {
            Some(version) => self.lasting.serve(version, true).await,
            None => Ok(()),
        }
    }
}
