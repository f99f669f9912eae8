//! Hub models, against a stand-in for the Hub on loopback.

use std::path::PathBuf;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::{Value, json};

use crate::support::{Llama, Service, copy_fixture, edit_json, files_under, fixture};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

async fn revision(Path((name, _)): Path<(String, String)>) -> Response {
    if name == "absent" {
        return (StatusCode::UNAUTHORIZED, "Invalid username or password.").into_response();
    }
    let created = if name == "old" { "2022-03-02T23:29:04.000Z" } else { "2024-10-31T00:46:04.000Z" };
    Json(json!({"id": format!("acme/{name}"), "sha": COMMIT, "createdAt": created})).into_response()
}

async fn tree(State(folder): State<PathBuf>) -> Json<Vec<Value>> {
    let entry = |file: PathBuf| json!({"type": "file", "oid": "0", "size": file.metadata().unwrap().len(), "path": file.file_name().unwrap().to_str()});
    Json(files_under(&folder).into_iter().map(entry).collect())
}

async fn file(State(folder): State<PathBuf>, Path((name, _, file)): Path<(String, String, String)>) -> Response {
    if name == "gated" {
        return (StatusCode::UNAUTHORIZED, [("x-error-code", "GatedRepo")]).into_response();
    }
    let bytes = std::fs::read(folder.join(file)).unwrap();
    ([("etag", forebear::domain::Digest::of(&bytes).hex()), ("x-repo-commit", COMMIT.into())], bytes).into_response()
}

#[tokio::test]
async fn a_hub_model_is_pinned_cached_and_the_same_as_its_folder() {
    let served = tempfile::tempdir().unwrap();
    Llama::new(1).write_shards(served.path(), 2);
    let hub = Router::new()
        .route("/api/models/acme/{name}/revision/{revision}", get(revision))
        .route("/api/models/acme/{name}/tree/{revision}", get(tree))
        .route("/acme/{name}/resolve/{revision}/{file}", get(file));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let service = Service::with(json!({"hub_endpoint": format!("http://{}", listener.local_addr().unwrap())})).await;
    tokio::spawn(axum::serve(listener, hub.with_state(served.path().to_owned())).into_future());
    Llama::new(1).write_shards(&service.path("copy"), 2);

    let request = |suspect: &str| json!({"suspect": suspect, "against": ["file:copy"], "depth": "quick"});
    let result = service.run("/attributions", request("hf:acme/base")).await.result();
    assert_eq!(
        (&result["relation"], &result["reproduce"]["models"][0]["commit"]),
        (&json!("identical"), &json!(COMMIT))
    );
    assert_eq!(result["suspect"]["card"]["created_at"], "2024-10-31T00:46:04Z");
    assert!(
        service.run("/attributions", request("hf:acme/old")).await.result()["suspect"]["card"]["created_at"].is_null()
    );
    service
        .run("/attributions", request("hf:acme/gated"))
        .await
        .assert_problem("hub_gated", "request access at https://huggingface.co/acme/gated");
    service.run("/attributions", request("hf:acme/absent")).await.assert_problem("hub_not_found", "spelling");

    // A repository of GGUFs holds a file for each precision, and the name says which.
    for kind in ["q8_0", "q4_k_m"] {
        std::fs::copy(fixture(&format!("formats/gguf_{kind}/model.gguf")), served.path().join(format!("{kind}.gguf")))
            .unwrap();
    }
    let chosen = || json!({"source": "hf:acme/base/q8_0.gguf"});
    assert_eq!(service.run("/models", chosen()).await.result()["precision"], "q8");
    service.run("/models", json!({"source": "hf:acme/base/q2.gguf"})).await.assert_problem("hub_not_found", "q2.gguf");
    // An adapter's base may be a Hub id.
    copy_fixture("formats/lora", &service.path("adapter"));
    std::fs::remove_file(service.path("adapter/tokenizer.model")).unwrap();
    edit_json(&service.path("adapter/adapter_config.json"), |config| {
        config["base_model_name_or_path"] = "acme/base".into()
    });
    assert_eq!(service.run("/attributions", request("file:adapter")).await.result()["parent"], "file:copy");

    let service = service.restart(|settings| settings.offline = true).await;
    assert_eq!(service.run("/attributions", request("hf:acme/base")).await.result()["relation"], "identical");
    assert_eq!(service.run("/models", chosen()).await.result()["precision"], "q8");
    service.run("/attributions", request("hf:acme/other")).await.assert_problem("hub_unavailable", "offline");
    service.stop().await;
}
