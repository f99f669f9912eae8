//! Events, webhooks and metrics.

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::support::{Answer, Service, eventually, items};

#[tokio::test]
async fn a_stream_of_events_resumes_after_the_last_one_seen() {
    let service = Service::start().await;
    let job = service.submit("/sweeps", service.long_sweep()).await;
    let follow =
        |last: &str| service.request(Method::GET, &format!("/jobs/{}/events", job.id())).header("last-event-id", last);
    let (mut stream, mut first) = (follow("0").send().await.unwrap(), String::new());
    assert_eq!(stream.headers()["content-type"], "text/event-stream");
    while !(first.contains("patching") && first.ends_with("\n\n")) {
        first += std::str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap();
    }
    drop(stream);
    let last_id =
        |text: &str| text.lines().filter_map(|line| line.strip_prefix("id: ")).next_back().unwrap().to_owned();
    let resumed = follow(&last_id(&first)).send().await.unwrap();
    service.submit(&format!("/jobs/{}/cancel", job.id()), Value::Null).await;
    let rest = resumed.text().await.unwrap();
    assert!(first.starts_with("id: 1\nevent: progress\n") && first.contains("\"queued\""), "{first}");
    assert!(rest.contains("event: done") && rest.contains("\"cancelled\""), "{rest}");
    assert_eq!(Answer::of(follow(&last_id(&rest))).await.status, 204);
    assert_eq!((first + &rest).replace(":\n\n", "").as_bytes(), Answer::of(follow("0")).await.bytes);
    service.stop().await;
}

/// Answers with these statuses in turn, each with a redirect to itself, and passes on what it is sent.
async fn receiver(statuses: &'static [u16]) -> (String, mpsc::UnboundedReceiver<(HeaderMap, String)>) {
    let (listener, (sender, received)) =
        (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), mpsc::unbounded_channel());
    let (address, turn) =
        (listener.local_addr().unwrap().to_string(), std::sync::Arc::new(std::sync::Mutex::new(statuses.iter())));
    let answer = move |headers: HeaderMap, body: String| async move {
        sender.send((headers, body)).unwrap();
        (StatusCode::from_u16(*turn.lock().unwrap().next().unwrap()).unwrap(), [("location", "/")])
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(answer))).into_future());
    (address, received)
}

#[tokio::test]
async fn a_webhook_is_signed_retried_and_sent_only_where_the_operator_allows() {
    let ((allowed, mut received), (other, mut strayed)) = (receiver(&[307, 200]).await, receiver(&[200]).await);
    let service = Service::with(json!({"webhook_allow": [allowed, other]})).await;
    let hook =
        service.run("/webhooks", json!({"url": format!("http://{allowed}/"), "events": ["job.succeeded"]})).await;
    let stale = service.run("/webhooks", json!({"url": format!("http://{other}/")})).await;
    let service = service.restart(|settings| settings.webhook_allow = vec![allowed]).await;
    service
        .run("/webhooks", json!({"url": format!("http://{other}/")}))
        .await
        .assert_problem("address_not_allowed", "webhook_allow");

    service.run("/models", json!({"source": "file:spectral"})).await.assert_problem("missing_file", "");
    let job = service.run("/models", json!({"source": "file:llama", "label": "case 7"})).await;
    let ((first, _), (headers, body)) = (received.recv().await.unwrap(), received.recv().await.unwrap());
    let header = |name: &str| headers[name].to_str().unwrap();
    let secret = BASE64_STANDARD.decode(hook.json["secret"].as_str().unwrap().strip_prefix("whsec_").unwrap()).unwrap();
    let signed = format!("{}.{}.{body}", header("webhook-id"), header("webhook-timestamp"));
    let signature = BASE64_STANDARD.decode(header("webhook-signature").strip_prefix("v1,").unwrap()).unwrap();
    Hmac::<sha2::Sha256>::new_from_slice(&secret).unwrap().chain_update(signed).verify_slice(&signature).unwrap();
    let payload: Value = serde_json::from_str(&body).unwrap();
    assert_eq!(
        (&payload["type"], &payload["data"]["id"], &payload["data"]["label"]),
        (&json!("job.succeeded"), &json!(job.id()), &json!("case 7"))
    );
    assert_eq!(first["webhook-id"], headers["webhook-id"]);

    let deliveries = async |hook: &Answer, field: &str| {
        let path = format!("/webhooks/{}/deliveries", hook.id());
        eventually(async || Some(service.get(&path).await.json["items"].take()).filter(|all| all[0][field].is_string()))
            .await
    };
    // Had the redirect been followed, the first attempt would have succeeded.
    let delivered = deliveries(&hook, "delivered_at").await;
    assert_eq!((items(&delivered).len(), &delivered[0]["attempts"]), (1, &json!(2)));
    assert!(deliveries(&stale, "last_error").await[0]["last_error"].as_str().unwrap().contains("may not go"));
    assert!(strayed.try_recv().is_err());
    service.stop().await;
}

#[tokio::test]
async fn metrics_count_the_queue_and_the_requests_and_name_no_job() {
    let service = Service::with(json!({"role": "api", "metrics_listen": "127.0.0.1:0"})).await;
    let job = service.submit("/discoveries", json!({"model": "file:llama"})).await;
    service.get(&format!("/jobs/{}", job.id())).await;
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let open = async |path: &str| {
        Answer::of(http.get(format!("http://{}{path}", service.server.metrics_address.unwrap()))).await
    };
    let text = String::from_utf8(open("/metrics").await.bytes).unwrap();
    assert!(text.contains(r#"forebear_http_request_seconds_count{route="GET /v1/jobs/{id}",status="200"}"#), "{text}");
    assert!(text.contains(r#"forebear_jobs{lane="research",status="queued"} "#) && !text.contains(job.id()));
    assert_eq!((open("/readyz").await.status, open("/v1/jobs").await.status), (200, 404));
    service.server.stop().await;
}
