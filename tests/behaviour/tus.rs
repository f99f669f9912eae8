//! Resumable uploads.

use reqwest::Method;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::{Answer, Service, eventually, fixture, tar};

async fn begin(service: &Service, length: usize) -> String {
    let begun = Answer::of(service.post("/tus").header("tus-resumable", "1.0.0").header("upload-length", length)).await;
    begun.headers["location"].to_str().unwrap().trim_start_matches("/v1").into()
}

async fn offset(service: &Service, path: &str) -> Option<usize> {
    let answer = Answer::of(service.request(Method::HEAD, path).header("tus-resumable", "1.0.0")).await;
    answer.headers.get("upload-offset")?.to_str().ok()?.parse().ok()
}

async fn send(service: &Service, path: &str, offset: usize, bytes: &[u8]) -> Answer {
    let request = service.request(Method::PATCH, path).header("tus-resumable", "1.0.0").header("upload-offset", offset);
    Answer::of(request.header("content-type", "application/offset+octet-stream").body(bytes.to_vec())).await
}

#[tokio::test]
async fn an_upload_resumes_where_its_client_vanished_even_after_a_restart() {
    let (service, archive) = (Service::start().await, tar(&fixture("llama"), "top"));
    let path = begin(&service, archive.len()).await;
    let mut socket = tokio::net::TcpStream::connect(service.server.address.unwrap()).await.unwrap();
    let head = format!(
        "PATCH /v1{path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}\r\ntus-resumable: 1.0.0\r\nupload-offset: 0\r\n\
         content-type: application/offset+octet-stream\r\ncontent-length: {}\r\n\r\n",
        service.server.key,
        archive.len()
    );
    socket.write_all(&[head.as_bytes(), &archive[..70_000]].concat()).await.unwrap();
    socket.shutdown().await.unwrap();
    eventually(async || offset(&service, &path).await.filter(|&offset| offset == 70_000)).await;

    let service = service.restart(|_| {}).await;
    send(&service, &path, 0, &archive).await.assert_problem("offset_mismatch", "70000");
    assert_eq!(send(&service, &path, 70_000, &archive[70_000..80_000]).await.headers["upload-offset"], "80000");
    send(&service, &path, 80_000, &archive).await.assert_problem("too_large", "limit");
    assert_eq!(send(&service, &path, 80_000, &archive[80_000..]).await.status, 204);
    assert_eq!((offset(&service, &path).await, service.blobs()), (Some(archive.len()), 4));
    let request = json!({"suspect": path.replace("/tus/", "upload:"), "against": ["file:llama"], "depth": "quick"});
    assert_eq!(service.run("/attributions", request).await.result()["relation"], "identical");
    service.stop().await;
}

#[tokio::test]
async fn an_upload_that_is_damaged_given_up_or_expired_leaves_nothing() {
    let (service, archive) = (Service::start().await, tar(&fixture("llama"), "top"));
    Answer::of(service.post("/tus").header("upload-length", 9))
        .await
        .assert_problem("precondition_failed", "Tus-Resumable");
    send(&service, &begin(&service, 1 << 30).await, 0, &[7; 1000]).await.assert_problem("bad_upload", "not a tar");
    let (short, dropped, forgotten) =
        (begin(&service, 90_000).await, begin(&service, 90_000).await, begin(&service, 90_000).await);
    for path in [&short, &dropped, &forgotten] {
        send(&service, path, 0, &archive[..50_000]).await;
    }
    send(&service, &short, 50_000, &archive[50_000..90_000]).await.assert_problem("bad_upload", "truncated");
    Answer::of(service.request(Method::DELETE, &dropped).header("tus-resumable", "1.0.0")).await;
    assert_eq!((offset(&service, &short).await, offset(&service, &dropped).await, service.blobs()), (None, None, 1));
    service.sql("UPDATE resumable_uploads SET expires_at = now()").await;
    assert_eq!(offset(&service, &forgotten).await, None);
    eventually(async || (service.blobs() == 0).then_some(())).await;
    service.stop().await;
}
