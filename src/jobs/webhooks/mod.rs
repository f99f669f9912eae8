//! Sends webhooks, signed as Standard Webhooks. Each is delivered at least once, or given up after a day.

mod allowed;

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tokio::{task::JoinSet, time::timeout};
use url::Url;

pub use self::allowed::Allowed;
use crate::{
    domain::{Code, Error, Result, ensure},
    store::{Due, Notices, RECHECK, Store},
};

/// Seconds to wait after each failed attempt.
const RETRIES: [u64; 9] = [1, 5, 30, 300, 1800, 7200, 18_000, 28_800, 36_000];
const PATIENCE: Duration = Duration::from_secs(15);
const AT_ONCE: usize = 32;

/// As the receiver is to be given it.
pub fn secret_text(secret: &[u8]) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(secret))
}

fn signature(secret: &[u8], id: &str, timestamp: i64, payload: &str) -> Result<String> {
    let signer = Hmac::<Sha256>::new_from_slice(secret).map_err(Error::internal)?;
    Ok(format!(
        "v1,{}",
        BASE64_STANDARD.encode(signer.chain_update(format!("{id}.{timestamp}.{payload}")).finalize().into_bytes())
    ))
}

/// The address is checked again, since the operator's list or the host's addresses may have changed.
async fn send(due: &Due, allowed: &Allowed) -> Result<()> {
    let url: Url = due.url.parse().map_err(Error::internal)?;
    // A proxy, a redirect or a second look-up could each lead somewhere that was not checked.
    let mut client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    if let (addresses @ [_, ..], Some(name)) = (allowed.check(&url).await?.as_slice(), url.domain()) {
        client = client.resolve_to_addrs(name, addresses);
    }
    let (id, now) = (due.id.to_string(), chrono::Utc::now().timestamp());
    let request = client.build().map_err(Error::internal)?.post(url).header("content-type", "application/json");
    let request = request.header("webhook-signature", signature(&due.secret, &id, now, &due.payload)?);
    let answer =
        request.header("webhook-id", id).header("webhook-timestamp", now).body(due.payload.clone()).send().await;
    let status = answer.map_err(|_| Code::Unavailable.because("the receiver cannot be reached"))?.status();
    ensure!(status.is_success(), Unavailable, "the receiver answered {}", status.as_u16());
    Ok(())
}

async fn attempt(store: Store, allowed: Arc<Allowed>, due: Due) {
    let outcome = timeout(PATIENCE, send(&due, &allowed)).await;
    let error = outcome.map_or_else(
        |_| Some("the receiver did not answer in time".into()),
        |sent| sent.err().map(|error| error.detail),
    );
    let retry_in =
        error.as_ref().and(RETRIES.get(due.attempts as usize - 1)).map(|&seconds| Duration::from_secs(seconds));
    metrics::counter!("forebear_webhook_attempts_total", "outcome" => if error.is_some() { "failed" } else { "delivered" }).increment(1);
    // If this is lost, the delivery becomes due again.
    store.settle_delivery(due.id, error.as_deref(), retry_in).await.ok();
}

/// It never ends.
pub async fn deliver(store: Store, allowed: Arc<Allowed>, notices: Notices) {
    let (mut sending, mut finished) = (JoinSet::new(), notices.finished.subscribe());
    loop {
        for due in store.take_deliveries(AT_ONCE - sending.len(), 2 * PATIENCE).await.unwrap_or_default() {
            sending.spawn(attempt(store.clone(), allowed.clone(), due));
        }
        tokio::select! {
            Some(_) = sending.join_next() => {}
            _ = timeout(RECHECK, finished.recv()) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answer is that of the standardwebhooks package.
    #[test]
    fn a_signature_is_that_of_standard_webhooks() {
        assert_eq!(
            signature(b"a secret of twenty-four!", "msg_1", 1_700_000_000, r#"{"a": 1}"#).unwrap(),
            "v1,WebYpdu/2YBBLaHU0Z43rF9hiZ4YACLT97xflbOdeak="
        );
    }
}
