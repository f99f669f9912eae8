//! Lets requests wait for a job to end without polling it hard.

use std::time::Duration;

use sqlx::postgres::PgListener;
use tokio::{sync::broadcast, time::Instant};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{JobRow, Project, Store};
use crate::domain::Result;

/// Notifications are lost while the listener reconnects, so waiters also look this often.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct JobWatch {
    finished: broadcast::Sender<Uuid>,
    stopping: CancellationToken,
}

impl JobWatch {
    /// Listens until `stopping`, which also ends every wait.
    pub async fn start(store: &Store, stopping: CancellationToken) -> Result<Self> {
        let mut listener = PgListener::connect_with(&store.pool).await?;
        listener.listen("forebear_job_finished").await?;
        let finished = broadcast::Sender::new(1024);
        let sender = finished.clone();
        tokio::spawn(stopping.clone().run_until_cancelled_owned(async move {
            loop {
                match listener.recv().await {
                    Ok(notice) => drop(notice.payload().parse().map(|id| sender.send(id))),
                    Err(_) => tokio::time::sleep(RECHECK).await,
                }
            }
        }));
        Ok(Self { finished, stopping })
    }

    /// The job, as soon as it is done or the time is up.
    pub async fn wait(&self, project: &Project, id: Uuid, patience: Duration) -> Result<JobRow> {
        let (deadline, mut finished) = (Instant::now() + patience, self.finished.subscribe());
        loop {
            let job = project.job(id).await?;
            if job.status.is_done() || Instant::now() >= deadline || self.stopping.is_cancelled() {
                return Ok(job);
            }
            let news = async { while finished.recv().await.is_ok_and(|other| other != id) {} };
            self.stopping
                .run_until_cancelled(tokio::time::timeout_at(deadline.min(Instant::now() + RECHECK), news))
                .await;
        }
    }
}
