//! Backups, and those that released versions made.

use std::path::Path;

use forebear::domain::Digest;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Answer, Service, fixture, fixtures, forebear, items, tar};

/// What it wrote to standard error, if it failed.
async fn command(folder: &Path, arguments: &str) -> Option<String> {
    let output = tokio::process::Command::from(forebear(folder, arguments)).output().await.unwrap();
    (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
}

async fn restored(backup: &[u8]) -> Service {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("backup.tar"), backup).unwrap();
    assert_eq!(command(folder.path(), "restore backup.tar").await, None);
    Service::within(folder, json!({})).await
}

#[tokio::test]
async fn a_backup_of_a_running_service_restores_to_the_same_results_and_a_damaged_one_is_refused() {
    let service = Service::start().await;
    let model = tar(&fixture("llama"), "top");
    Answer::of(service.post("/models?name=parent&reference=true").body(model.clone())).await.result();
    let (job, key) =
        (Answer::of(service.post("/attributions").body(model)).await, service.key("default", "read").await);
    assert_eq!(command(service.folder.path(), "backup backup.tar").await, None);
    assert!(command(service.folder.path(), "restore backup.tar").await.unwrap().contains("has been used"));
    let backup = std::fs::read(service.folder.path().join("backup.tar")).unwrap();

    let (elsewhere, mut changed) = (tempfile::tempdir().unwrap(), backup.clone());
    changed[backup.len() / 2] ^= 1;
    for damaged in [&changed, &backup[..backup.len() / 1024 * 512]] {
        std::fs::write(elsewhere.path().join("backup.tar"), damaged).unwrap();
        assert!(command(elsewhere.path(), "restore backup.tar").await.unwrap().contains("not a whole Forebear backup"));
    }

    let copy = restored(&backup).await;
    let of_the_job =
        ["", "/attestation", "/events", "/artifacts/lineage.cdx.json"].map(|part| format!("/jobs/{}{part}", job.id()));
    for path in of_the_job.iter().map(String::as_str).chain([
        "/jobs",
        "/models",
        "/uploads",
        "/signing-key",
        "/models/parent/fingerprint",
    ]) {
        assert!(
            Answer::of(copy.as_key(&key, Method::GET, path)).await.bytes == service.get(path).await.bytes,
            "{path}"
        );
    }
    let again =
        Answer::of(copy.post("/attributions").header("cache-control", "no-cache").json(&job.json["request"])).await;
    assert_eq!(again.result()["candidates"][0]["neuron_match"], job.result()["candidates"][0]["neuron_match"]);
    copy.stop().await;
    service.stop().await;
}

/// A later version may add fields.
fn holds(ours: &Value, stored: &Value) -> bool {
    match stored {
        Value::Object(fields) => fields.iter().all(|(name, field)| holds(&ours[name], field)),
        Value::Array(all) => {
            items(ours).len() == all.len() && items(ours).iter().zip(all).all(|(ours, item)| holds(ours, item))
        }
        _ => ours == stored,
    }
}

/// Each folder has a backup, and in `answers.json` what the version that made it answered to each key and path.
#[tokio::test]
async fn what_released_versions_stored_opens_whole() {
    let versions = fixtures("stored/backups");
    assert!(!versions.is_empty());
    for (version, folder) in versions {
        let read = |name: &str| zstd::decode_all(std::fs::File::open(folder.join(name)).unwrap()).unwrap();
        let (service, answers) = (
            restored(&read("backup.tar.zst")).await,
            serde_json::from_slice::<Value>(&read("answers.json.zst")).unwrap(),
        );
        for stored in items(&answers["reads"]) {
            let [key, path] = ["key", "path"].map(|field| stored[field].as_str().unwrap());
            let ours = Answer::of(service.as_key(key, Method::GET, path)).await;
            let same = stored
                .get("json")
                .map_or_else(|| stored["sha256"] == Digest::of(&ours.bytes).hex(), |json| holds(&ours.json, json));
            assert!(ours.status == stored["status"] && same, "{version}: {path}");
        }
        // The files behind the rows still serve new jobs.
        for stored in items(&answers["jobs"]) {
            let [key, path] = ["key", "path"].map(|field| stored[field].as_str().unwrap());
            let request =
                service.as_key(key, Method::POST, path).header("cache-control", "no-cache").json(&stored["request"]);
            assert!(holds(&Answer::of(request).await.result(), &stored["result"]), "{version}: {}", stored["request"]);
        }
        service.stop().await;
    }
}
