//! What every process does now and then, whether or not it runs jobs. Any number may do it at once.

use std::time::Duration;

use crate::{
    domain::Result,
    store::{DEAD_AFTER, Retention, Store},
};

async fn every<F: Future<Output = Result<()>>>(seconds: u64, chore: &str, work: impl Fn() -> F) {
    loop {
        if let Err(error) = work().await {
            tracing::warn!(%error, "{chore} failed");
        }
        tokio::time::sleep(Duration::from_secs(seconds)).await;
    }
}

async fn recover(store: &Store) -> Result<()> {
    if let recovered @ 1.. = store.recover_jobs(DEAD_AFTER).await? {
        tracing::warn!(recovered, "took back the jobs of a silent worker");
        metrics::counter!("forebear_jobs_recovered_total").increment(recovered);
    }
    Ok(())
}

/// It never ends. The chores run side by side, so that storage which is out of reach delays no recovery.
pub async fn keep_house(store: Store, retention: Retention) {
    tokio::join!(
        every(2, "recovery", || recover(&store)),
        every(10, "retention", || store.enforce(retention)),
        every(10, "deleting blobs", || store.delete_litter(false)),
        every(5, "tidying the cache", || store.tidy_cache()),
    );
}
