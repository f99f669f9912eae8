//! News from the database, so that requests and workers can wait without polling it hard.

use std::time::Duration;

use sqlx::postgres::PgListener;
use tokio::{
    sync::{broadcast, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{JobRow, Project, Store};
use crate::domain::Result;

/// Notices are lost while the listener reconnects, so whoever waits also looks this often.
pub const RECHECK: Duration = Duration::from_secs(1);

const FINISHED: &str = "forebear_job_finished";
const QUEUED: &str = "forebear_job_queued";
const RESIDENCY: &str = "forebear_residency";

#[derive(Clone)]
pub struct Notices {
    pub finished: broadcast::Sender<Uuid>,
    pub queued: watch::Sender<()>,
    /// A model was pinned, unpinned, evicted or deleted.
    pub residency: watch::Sender<()>,
    stopping: CancellationToken,
}

impl Notices {
    /// Listens until `stopping`, which also ends every wait.
    pub async fn start(store: &Store, stopping: CancellationToken) -> Result<Self> {
        let mut listener = PgListener::connect_with(&store.pool).await?;
        listener.listen_all([FINISHED, QUEUED, RESIDENCY]).await?;
        let (finished, [queued, residency]) = (broadcast::Sender::new(1024), [(); 2].map(watch::Sender::new));
        let notices = Self { finished, queued, residency, stopping: stopping.clone() };
        let to = notices.clone();
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            loop {
                match listener.recv().await {
                    Ok(notice) if notice.channel() == QUEUED => to.queued.send_replace(()),
                    Ok(notice) if notice.channel() == RESIDENCY => to.residency.send_replace(()),
                    Ok(notice) => drop(notice.payload().parse().map(|id| to.finished.send(id))),
                    Err(_) => tokio::time::sleep(RECHECK).await,
                }
            }
        }));
        Ok(notices)
    }

    /// The job, as soon as it is done or the time is up.
    pub async fn wait(&self, project: &Project, id: Uuid, patience: Duration) -> Result<JobRow> {
        let (deadline, mut finished) = (Instant::now() + patience, self.finished.subscribe());
        let mut job = project.job(id).await?;
        while !job.status.is_done() && Instant::now() < deadline && !self.stopping.is_cancelled() {
            let news = async { while finished.recv().await.is_ok_and(|other| other != id) {} };
            self.stopping
                .run_until_cancelled(tokio::time::timeout_at(deadline.min(Instant::now() + RECHECK), news))
                .await;
            // A caller whose job was accepted must learn its id, even if the database has gone since.
            match project.job(id).await {
                Err(error) if error.code == crate::domain::Code::Unavailable => {}
                outcome => job = outcome?,
            }
        }
        Ok(job)
    }
}
