//! One device's worker: it takes jobs while it has room, and says that it is alive.

use std::{collections::HashMap, sync::Arc, time::Duration};

use strum::IntoEnumIterator;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::runner::Runner;
use crate::{
    domain::{Lane, Result},
    library::Library,
    store::{Notices, Offer, RECHECK, Store},
};

const HEARTBEAT: Duration = Duration::from_secs(2);

pub struct Workers(JoinSet<()>);

#[derive(Clone)]
struct Worker {
    id: Uuid,
    runner: Runner,
    notices: Notices,
    /// Jobs at a time in each lane.
    slots: usize,
    private: bool,
}

impl Workers {
    /// One for each library, which has a device. They work until `stopping`, and then hand their jobs back.
    /// A command's own server has one worker, with the id `private`.
    pub async fn start(
        store: &Store,
        libraries: &[Arc<Library>],
        notices: &Notices,
        stopping: &CancellationToken,
        private: Option<Uuid>,
    ) -> Result<Self> {
        let mut tasks = JoinSet::new();
        for library in libraries.iter().take(private.map_or(usize::MAX, |_| 1)) {
            // Two, so that a download does not hold up the lane. On a GPU they would only compete for its memory.
            let slots = if library.compute().is_gpu() { 1 } else { 2 };
            let runner = Runner { store: store.clone(), library: library.clone(), stopping: stopping.clone() };
            let worker = Worker {
                id: private.unwrap_or_else(Uuid::now_v7),
                runner,
                notices: notices.clone(),
                slots,
                private: private.is_some(),
            };
            worker.beat().await?;
            tasks.spawn(worker.work());
        }
        Ok(Self(tasks))
    }

    pub async fn stopped(self) {
        self.0.join_all().await;
    }
}

impl Worker {
    async fn work(self) {
        let (stopping, mut running) = (&self.runner.stopping, JoinSet::new());
        // A claim is never dropped halfway, which would leave its job to be counted as a crash.
        tokio::join!(self.take_jobs(&mut running), stopping.run_until_cancelled(self.keep_beating()));
        running.join_all().await;
        timeout(HEARTBEAT, self.runner.store.retire(self.id)).await.ok();
    }

    async fn take_jobs(&self, running: &mut JoinSet<()>) {
        let (Runner { store, library, stopping }, mut queued) = (&self.runner, self.notices.queued.subscribe());
        let mut lanes = HashMap::new();
        while !stopping.is_cancelled() {
            let running_in = Lane::iter().map(|lane| (lane, lanes.values().filter(|busy| **busy == lane).count()));
            let open =
                running_in.filter(|(_, jobs)| *jobs <= self.slots).map(|(lane, jobs)| (lane, jobs == self.slots));
            match store
                .claim(&Offer { worker: self.id, lanes: open.collect(), holds: library.holds(), private: self.private })
                .await
            {
                Ok(Some(claim)) => {
                    let lane = claim.job.lane;
                    lanes.insert(running.spawn(self.runner.clone().attempt(claim)).id(), lane);
                    continue;
                }
                Ok(None) => {}
                Err(error) => tracing::warn!(%error, "the queue cannot be read"),
            }
            tokio::select! {
                Some(ended) = running.join_next_with_id() => {
                    lanes.remove(&ended.map_or_else(|panic| panic.id(), |(id, ())| id));
                    self.notices.residency.send_replace(());
                }
                _ = timeout(RECHECK, queued.changed()) => {}
                () = stopping.cancelled() => {}
            }
        }
    }

    async fn keep_beating(&self) {
        let mut residency = self.notices.residency.subscribe();
        loop {
            timeout(HEARTBEAT, residency.changed()).await.ok();
            if let Err(error) = self.beat().await {
                tracing::warn!(%error, "the heartbeat failed");
            }
        }
    }

    async fn beat(&self) -> Result<()> {
        let Runner { store, library, .. } = &self.runner;
        // What is evicted is reported at once.
        while library.obey(&store.heartbeat(self.id, &library.status(), self.slots, &library.holds()).await?) {}
        let status = library.status();
        let resident: u64 = status.resident.iter().map(|held| held.bytes).sum();
        metrics::gauge!("forebear_resident_bytes", "device" => status.device).set(resident as f64);
        metrics::gauge!("forebear_process_bytes").set(status.process_bytes as f64);
        Ok(())
    }
}
