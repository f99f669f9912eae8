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
    uploads: Mutex<HashMap<Uuid, Arc<Semaphore>>>,
}

impl Limits {
    pub fn new(settings: LimitSettings) -> Self {
        let limiter = |rate: NonZeroU32| {
            RateLimiter::keyed(Quota::per_second(rate).allow_burst(rate.saturating_mul(BURST_SECONDS)))
        };
        Self {
            reads: limiter(settings.reads_per_second),
            writes: limiter(settings.writes_per_second),
            uploads: Mutex::default(),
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

    /// Held while an upload arrives, since each takes a thread and its buffers.
    pub fn upload_slot(&self, project: Uuid) -> Result<OwnedSemaphorePermit> {
        let (mut all, limit) =
            (self.uploads.lock().unwrap_or_else(PoisonError::into_inner), self.settings.uploads_at_once);
        let own = all.entry(project).or_insert_with(|| Arc::new(Semaphore::new(limit as usize))).clone();
        own.try_acquire_owned().map_err(|_| {
            Code::RateLimited.because(format!("the project has {limit} uploads under way; wait for one to end"))
        })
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
