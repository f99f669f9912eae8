//! One attempt at one job: claim it, compute while reporting progress, and record how it ended.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Finished, Request, execute};
use crate::{
    domain::{Code, Error, Progress, Result, ensure},
    library::{Library, Session},
    store::{Attempt, Claim, Ending, Pins, Store},
};

/// A job that has taken this many workers with it is not tried again.
const MAX_CRASHES: i32 = 3;

/// How often progress is written and the cancel flag is read.
const REPORT_EVERY: Duration = Duration::from_millis(200);

/// How long a finished result waits for the database to come back.
const SAVE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Runner {
    pub store: Store,
    pub library: Arc<Library>,
    /// Hands every running job back to the queue.
    pub stopping: CancellationToken,
}

impl std::fmt::Debug for Runner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Runner")
    }
}

/// How a stored request of some kind is run.
pub type Compute = fn(&str, &Session, &Progress) -> Result<Finished>;

pub fn compute<R: Request>(request: &str, session: &Session, progress: &Progress) -> Result<Finished> {
    execute(serde_json::from_str::<R>(request)?, session, progress)
}

impl Runner {
    /// An error here means that the outcome could not be recorded, and the queue tries again.
    #[tracing::instrument(skip(self, compute))]
    pub async fn attempt(&self, job: Uuid, compute: Compute) -> Result<()> {
        let Some(Claim { attempt, request, pins, crashes, cancel_requested }) = self.store.claim(job).await? else {
            return Ok(());
        };
        let started = Instant::now();
        let outcome = if cancel_requested {
            Err(Code::Cancelled.because("the job was cancelled"))
        } else if crashes >= MAX_CRASHES {
            Err(Code::WorkerCrashed.because(format!(
                "{crashes} workers died while running this job, perhaps for lack of memory; it is not tried again"
            )))
        } else {
            self.supervise(&attempt, request, pins, compute).await
        };
        let ending = match outcome {
            Ok((result, artifacts)) => Ending::Succeeded { result, artifacts },
            Err(error) if error.code == Code::Cancelled && self.stopping.is_cancelled() && !cancel_requested => {
                tracing::info!("job handed back");
                return attempt.hand_back().await;
            }
            Err(error) if error.code == Code::Cancelled => Ending::Cancelled,
            Err(error) if error.code == Code::Unavailable => return Err(error),
            Err(error) => Ending::Failed(error),
        };
        let recorded = self.save(&attempt, &ending).await?;
        let seconds = started.elapsed().as_secs_f64();
        match ending {
            _ if !recorded => tracing::warn!("the job was taken over; this attempt's outcome is dropped"),
            Ending::Succeeded { .. } => tracing::info!(seconds, "job succeeded"),
            Ending::Failed(error) if error.code == Code::Internal => tracing::error!(%error, "job failed"),
            Ending::Failed(error) => tracing::info!(code = %error.code, "job failed"),
            Ending::Cancelled => tracing::info!(seconds, "job cancelled"),
        }
        Ok(())
    }

    /// Computes on other threads, while this task carries progress out and a cancel in.
    async fn supervise(&self, attempt: &Attempt, request: String, pins: Pins, compute: Compute) -> Result<Finished> {
        let (stop, latest) = (self.stopping.child_token(), Arc::new(Mutex::new((String::from("starting"), 0.0))));
        let _stop_if_dropped = stop.clone().drop_guard();
        let progress = Progress::new({
            let (stop, latest) = (stop.clone(), latest.clone());
            move |phase, fraction| {
                ensure!(!stop.is_cancelled(), Cancelled, "the job was cancelled");
                let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
                phase.clone_into(&mut latest.0);
                latest.1 = fraction.max(latest.1);
                Ok(())
            }
        });
        let session = Session::attempt(self.library.clone(), attempt.clone(), pins);
        let mut work = tokio::task::spawn_blocking(move || compute(&request, &session, &progress));
        loop {
            if let Ok(ended) = tokio::time::timeout(REPORT_EVERY, &mut work).await {
                return ended.unwrap_or_else(|panic| {
                    Err(Error::internal(format!("the computation failed unexpectedly: {panic}")))
                });
            }
            let (phase, fraction) = latest.lock().unwrap_or_else(PoisonError::into_inner).clone();
            if attempt.report(&phase, fraction).await == Ok(false) {
                stop.cancel();
            }
        }
    }

    async fn save(&self, attempt: &Attempt, ending: &Ending) -> Result<bool> {
        let deadline = Instant::now() + SAVE_PATIENCE;
        loop {
            match attempt.finish(ending).await {
                Err(error) if error.code != Code::Unavailable => {
                    return attempt.finish(&Ending::Failed(error.about("the result could not be stored"))).await;
                }
                Err(_) if Instant::now() < deadline => tokio::time::sleep(Duration::from_secs(1)).await,
                outcome => return outcome,
            }
        }
    }
}
