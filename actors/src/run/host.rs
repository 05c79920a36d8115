//! Carries out what the mesh decides: starts, drains and ends tenures.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use actix::Addr;
use shoal_shard::{ControllerName, Freshness, Grant, Identity, Mesh, MeshError, MeshEvent, Partition};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;

use super::Tenure;
use super::controller_actor::{Acquire, ControllerActor, Release};
use crate::cache::{Barrier, Feed, Feeds};
use crate::metrics::{Handover, Metrics};
use crate::rig::Switch;

pub(super) struct Host {
    pub identity: Identity,
    pub mesh: Mesh,
    pub feeds: Arc<Feeds>,
    pub metrics: Arc<Metrics>,
    /// The feeds that some controller cannot work without.
    pub required: Vec<Arc<Feed>>,
    pub controllers: Vec<(ControllerName, Addr<ControllerActor>)>,
    pub serving: BTreeSet<ControllerName>,
    pub tenures: HashMap<Partition, Arc<Tenure>>,
}

impl Host {
    pub fn handle(&mut self, event: MeshEvent) -> Result<(), MeshError> {
        match &event {
            MeshEvent::Acquired { grants, .. } => {
                self.metrics.count_handover(Handover::Acquired, grants.len())
            }
            MeshEvent::Drain(grants) => self.metrics.count_handover(Handover::Released, grants.len()),
            MeshEvent::Lost(grants) => self.metrics.count_handover(Handover::Lost, grants.len()),
            _ => {}
        }
        match event {
            MeshEvent::Controllers(serving) => self.serve(serving),
            MeshEvent::Acquired { grants, freshness } => self.acquire(grants, freshness),
            MeshEvent::Drain(grants) => self.drain(grants),
            MeshEvent::Lost(_) if Switch::NoGate.is_on() => {}
            MeshEvent::Lost(grants) => self.release(&grants).iter().for_each(|tenure| tenure.end()),
            MeshEvent::Rewound => self.rewind(),
            MeshEvent::Failed(error) => return Err(error),
        }
        Ok(())
    }

    /// Handles events up to the first grant.
    pub async fn until_acquired(
        &mut self,
        events: &mut UnboundedReceiver<MeshEvent>,
    ) -> Result<(), MeshError> {
        while self.tenures.is_empty()
            && let Some(event) = events.recv().await
        {
            self.handle(event)?;
        }
        Ok(())
    }

    fn serve(&mut self, serving: BTreeSet<ControllerName>) {
        // Someone else ran a controller that is new here, and left no marks.
        let barrier = Arc::new(Barrier::new(Freshness::Unknown));
        for (name, actor) in &self.controllers {
            match (self.serving.contains(name), serving.contains(name)) {
                (true, false) => actor.do_send(Release(Partition::all().collect())),
                (false, true) if !self.tenures.is_empty() => {
                    let tenures =
                        self.tenures.values().filter(|tenure| tenure.is_active()).cloned().collect();
                    actor.do_send(Acquire { tenures, barrier: barrier.clone() });
                }
                _ => {}
            }
        }
        self.serving = serving;
    }

    fn acquire(&mut self, grants: Vec<Grant>, freshness: Freshness) {
        let barrier = Arc::new(Barrier::new(freshness));
        let begin = |grant| Arc::new(Tenure::new(&self.identity, grant, self.mesh.gate(), barrier.clone()));
        let tenures: Vec<_> = grants.into_iter().map(begin).collect();
        self.tenures.extend(tenures.iter().map(|tenure| (tenure.partition, tenure.clone())));
        for (_, actor) in self.controllers.iter().filter(|(name, _)| self.serving.contains(name)) {
            actor.do_send(Acquire { tenures: tenures.clone(), barrier: barrier.clone() });
        }
    }

    /// Stops new passes under `grants`. The tenures stay listed, so that a loss can still cut a drain short.
    fn release(&self, grants: &[Grant]) -> Vec<Arc<Tenure>> {
        let held = |grant: &Grant| {
            self.tenures.get(&grant.partition()).filter(|tenure| tenure.grant() == Some(*grant))
        };
        let tenures: Vec<_> = grants.iter().filter_map(held).cloned().collect();
        let partitions: HashSet<_> = tenures.iter().map(|tenure| tenure.partition).collect();
        self.controllers.iter().for_each(|(_, actor)| actor.do_send(Release(partitions.clone())));
        tenures
    }

    fn drain(&self, grants: Vec<Grant>) {
        let tenures = self.release(&grants);
        let drained = Tenure::drain(tenures.clone());
        let (mesh, feeds, required) = (self.mesh.clone(), self.feeds.clone(), self.required.clone());
        spawn_local(async move {
            let settled = drained.await;
            let vouched = |(tenure, settled): (&Arc<Tenure>, bool)| {
                tenure.grant().filter(|_| settled && tenure.barrier.is_covered_by(&required))
            };
            let clean: Vec<_> = tenures.iter().zip(settled).filter_map(vouched).collect();
            let unclean: Vec<_> = grants.into_iter().filter(|grant| !clean.contains(grant)).collect();
            for (grants, marks) in [(clean, Some(feeds.marks())), (unclean, None)] {
                if !grants.is_empty() {
                    mesh.drained(grants, marks);
                }
            }
        });
    }

    fn rewind(&self) {
        let mesh = self.mesh.clone();
        self.feeds.all().iter().for_each(|feed| feed.rewind());
        let required = self.required.clone();
        let barrier = Barrier::new(Freshness::Unknown);
        spawn_local(async move {
            barrier.pass(&required).await;
            mesh.set_ready(true);
        });
    }
}
