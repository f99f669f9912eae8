//! The queue library's workers: one for each lane.

use std::{marker::PhantomData, sync::Arc, time::Duration};

use graphile_worker::{IntoTaskHandlerResult, TaskHandler, WorkerContext, WorkerOptions};
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    KindVisitor, Request, for_each_kind,
    runner::{Runner, compute},
};
use crate::{
    domain::{Error, Lane, Result},
    library::Library,
    store::{QUEUE_SCHEMA, Store, Ticket},
};

const HEARTBEAT: Duration = Duration::from_secs(2);
const DEAD_AFTER: Duration = Duration::from_secs(15);

/// How long a job has to notice that it is being handed back.
const GRACE: Duration = Duration::from_secs(10);

/// The task of one kind of job.
#[derive(Serialize, Deserialize)]
#[serde(transparent, bound = "")]
struct Task<R> {
    ticket: Ticket,
    #[serde(skip)]
    kind: PhantomData<R>,
}

impl<R: Request> TaskHandler for Task<R> {
    const IDENTIFIER: &'static str = R::KIND.into_str();

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        let runner = context.get_ext::<Runner>().ok_or_else(|| Error::internal("the worker has no runner"))?;
        runner.attempt(self.ticket.job, compute::<R>).await
    }
}

struct Define(WorkerOptions);

impl KindVisitor for Define {
    fn visit<R: Request>(&mut self) {
        self.0 = std::mem::take(&mut self.0).define_job::<Task<R>>();
    }
}

pub struct Workers(JoinSet<()>);

impl Workers {
    /// Works until `stopping`, and then hands the running jobs back.
    pub async fn start(store: Store, library: Arc<Library>, stopping: CancellationToken) -> Result<Self> {
        store.requeue_stranded_jobs().await?;
        let runner = Runner { store, library, stopping };
        Ok(Self(Lane::iter().map(|lane| keep_working(runner.clone(), lane)).collect()))
    }

    pub async fn stopped(self) {
        self.0.join_all().await;
    }
}

/// The library's worker gives up when it loses the database, so it is built again.
async fn keep_working(runner: Runner, lane: Lane) {
    while !runner.stopping.is_cancelled() {
        if let Err(error) = work(&runner, lane).await {
            tracing::warn!(%error, %lane, "the worker stopped; starting it again");
            runner.stopping.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
        }
    }
}

async fn work(runner: &Runner, lane: Lane) -> Result<()> {
    let mut options = Define(WorkerOptions::default());
    for_each_kind(&mut options);
    let options = Lane::iter()
        .filter(|other| *other != lane)
        .fold(options.0, |options, other| options.add_forbidden_flag(&other.to_string()));
    let worker = options
        .pg_pool(runner.store.pool.clone())
        .schema(QUEUE_SCHEMA)
        // Two, so that a download does not hold up the lane.
        .concurrency(2)
        .heartbeat_interval(HEARTBEAT)
        .sweep_interval(HEARTBEAT)
        .sweep_threshold(DEAD_AFTER)
        .recovery_delay(Duration::ZERO)
        .listen_os_shutdown_signals(false)
        .shutdown_signal(runner.stopping.clone().cancelled_owned())
        .shutdown_grace_period(GRACE)
        .shutdown_interrupted_job_retry_delay(Duration::ZERO)
        .add_extension(runner.clone())
        .init();
    worker.await.map_err(Error::internal)?.run().await.map_err(Error::internal)
}
