//! One attempt at one job: compute while reporting progress, and record how it ended.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::execute::execute;
use crate::{
    domain::{Code, Error, Progress, Result, ensure},
    library::{Library, Session},
    store::{Attempt, Claim, Claimed, Ending, RECHECK, Store},
};

/// How often progress is written and the cancel flag is read.
const REPORT_EVERY: Duration = Duration::from_millis(200);
/// A job waits 1, 2, 4 ... seconds for the storage or the database to come back, about four minutes in all.
const MAX_SETBACKS: i32 = 8;
/// How long a server that is stopping waits for the database to take a job back.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Runner {
    pub store: Store,
    pub library: Arc<Library>,
    /// Hands every running job back to the queue.
    pub stopping: CancellationToken,
}

impl Runner {
    #[tracing::instrument(skip_all, fields(job = %job.id))]
    pub async fn attempt(self, Claim { attempt, job }: Claim) {
        let (started, kind, setbacks) = (Instant::now(), job.kind, job.setbacks);
        let ending = match self.stopping.run_until_cancelled(self.supervise(&attempt, job)).await {
            Some(Ok(ending)) => ending,
            Some(Err(error)) if error.code == Code::Unavailable && setbacks < MAX_SETBACKS => {
                tracing::warn!(%error, "job set back");
                Ending::HandedBack { wait: Some(Duration::from_secs(1 << setbacks)) }
            }
            Some(Err(error)) if error.code == Code::Cancelled => Ending::Cancelled,
            Some(Err(error)) => {
                self.leave_a_spoilt_gpu().await;
                Ending::Failed(error)
            }
            None => Ending::HandedBack { wait: None },
        };
        let given_up = async {
            self.stopping.cancelled().await;
            tokio::time::sleep(GRACE).await
        };
        let recorded = tokio::select! {
            recorded = save(&attempt, &ending) => recorded,
            () = given_up => return tracing::warn!("the job could not be handed back, and will be recovered"),
        };
        let (seconds, status) = (started.elapsed().as_secs_f64(), ending.status());
        match (recorded, &ending) {
            (Err(error), _) => tracing::error!(%error, "the job's end could not be recorded"),
            (Ok(false), _) => tracing::warn!("the job was taken over; this attempt's outcome is dropped"),
            (_, Ending::Failed(error)) if error.code == Code::Internal => tracing::error!(%error, "job failed"),
            (_, Ending::Failed(error)) => tracing::info!(code = %error.code, "job failed"),
            (_, Ending::HandedBack { .. }) => tracing::info!("job handed back"),
            _ => tracing::info!(seconds, "job {status}"),
        }
        let labels = [("kind", kind.to_string()), ("outcome", status.to_string())];
        metrics::histogram!("forebear_job_attempt_seconds", &labels).record(seconds);
    }

    /// After a CUDA fault every later call of this process fails, so only a new process can help.
    async fn leave_a_spoilt_gpu(&self) {
        let compute = self.library.compute().clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || compute.settle()).await {
            tracing::error!(%error, "the GPU can no longer be used; exiting, so that the process is started anew");
            std::process::exit(1);
        }
    }

    /// Computes on other threads, while this task carries progress out and a cancel in.
    async fn supervise(&self, attempt: &Attempt, job: Claimed) -> Result<Ending> {
        let (stop, latest) = (CancellationToken::new(), Arc::new(Mutex::new((String::from("starting"), 0.0))));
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
        let session = Session::attempt(self.library.clone(), attempt.clone(), job.pins.0, job.inputs, stop.clone());
        let mut work =
            tokio::task::spawn_blocking(move || execute(job.kind, &job.request, job.fresh, &session, &progress));
        loop {
            if let Ok(ended) = timeout(REPORT_EVERY, &mut work).await {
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
}

/// A finished result waits for as long as the database is away. If it cannot be stored, the job fails with the cause.
async fn save(attempt: &Attempt, ending: &Ending) -> Result<bool> {
    let mut failure = None;
    loop {
        match attempt.finish(failure.as_ref().unwrap_or(ending)).await {
            Err(error) if error.code != Code::Unavailable && failure.is_none() => {
                failure = Some(Ending::Failed(error.about("the result could not be stored")));
            }
            // If not even the failure fits the disk, the result may as well wait for room.
            Err(error) if matches!(error.code, Code::Unavailable | Code::StorageFull) => {
                failure = None;
                tokio::time::sleep(RECHECK).await;
            }
            recorded => return recorded,
        }
    }
}
