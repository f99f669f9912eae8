//! How much one project may ask of one process, so that its flood is not the others' problem.

use std::{
    collections::HashMap,
    num::NonZeroU32,
    sync::{Arc, Mutex, PoisonError},
};

use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

use crate::{
    domain::{Code, Result, ensure},
    store::Project,
};

const MAX_STREAMS: u32 = 256;
/// A burst may spend this many seconds' allowance at once.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(5).unwrap();

/// `config/default.toml` explains each.
#[derive(Clone, Copy)]
pub struct LimitSettings {
    pub reads_per_second: NonZeroU32,
    pub writes_per_second: NonZeroU32,
    pub queued_jobs: u32,
    pub uploads_at_once: u32,
    pub upload_bytes: u64,
}

pub struct Limits {
    pub settings: LimitSettings,
    reads: DefaultKeyedRateLimiter<Uuid>,
    writes: DefaultKeyedRateLimiter<Uuid>,
    slots: Mutex<HashMap<(Uuid, &'static str), Arc<Semaphore>>>,
}

impl Limits {
    pub fn new(settings: LimitSettings) -> Self {
        let limiter = |rate: NonZeroU32| {
            RateLimiter::keyed(Quota::per_second(rate).allow_burst(rate.saturating_mul(BURST_SECONDS)))
        };
        Self {
            reads: limiter(settings.reads_per_second),
            writes: limiter(settings.writes_per_second),
            slots: Mutex::default(),
            settings,
        }
    }

    pub fn check_rate(&self, project: Uuid, writing: bool) -> Result<()> {
        let (limiter, rate, what) = match writing {
            true => (&self.writes, self.settings.writes_per_second, "writes"),
            false => (&self.reads, self.settings.reads_per_second, "reads"),
        };
        ensure!(
            limiter.check_key(&project).is_ok(),
            RateLimited,
            "the project is over its limit of {rate} {what} a second; slow down"
        );
        Ok(())
    }

    fn hold(&self, project: Uuid, what: &'static str, limit: u32) -> Result<OwnedSemaphorePermit> {
        let mut all = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let own = all.entry((project, what)).or_insert_with(|| Arc::new(Semaphore::new(limit as usize))).clone();
        own.try_acquire_owned().map_err(|_| {
            Code::RateLimited
                .because(format!("the project is at its limit of {limit} {what} at once; wait for one to end"))
        })
    }

    /// Held while an upload or a large request arrives, since each takes a thread or its buffers.
    pub fn upload_slot(&self, project: Uuid) -> Result<OwnedSemaphorePermit> {
        self.hold(project, "uploads", self.settings.uploads_at_once)
    }

    /// An import is held in memory whole.
    pub fn import_slot(&self, project: Uuid) -> Result<OwnedSemaphorePermit> {
        self.hold(project, "import of a fingerprint", 1)
    }

    /// Each stream asks the database four times a second.
    pub fn stream_slot(&self, project: Uuid) -> Result<OwnedSemaphorePermit> {
        self.hold(project, "event streams", MAX_STREAMS)
    }

    pub async fn check_queue(&self, project: &Project) -> Result<()> {
        let limit = self.settings.queued_jobs;
        ensure!(
            project.queued_jobs().await? < limit.into(),
            QueueFull,
            "the project has {limit} jobs queued; wait, or cancel some"
        );
        Ok(())
    }
}
