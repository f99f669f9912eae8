//! The key, the OpenAPI document, and what is stored.

use reqwest::Method;
use serde_json::json;

use crate::support::{Answer, Service};

#[test]
fn the_openapi_document_in_the_repository_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/openapi/forebear.json");
    let current = forebear::api::document().to_pretty_json().unwrap() + "\n";
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(path, &current).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == current, "run the tests with UPDATE_OPENAPI=1");
    for reference in current.split("#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(current.contains(&format!("\n      \"{name}\": {{")), "the schema {name} is not defined");
    }
}

#[tokio::test]
async fn a_few_routes_are_open_and_a_wrong_address_gets_a_problem() {
    let service = Service::start().await;
    for path in ["/healthz", "/readyz", "/docs"] {
        assert_eq!(Answer::of(service.anonymous(Method::GET, path)).await.status, 200, "{path}");
    }
    service.get("/nothing").await.assert_problem("not_found", "route");
    service.get("/jobs/seven").await.assert_problem("not_found", "address");
    service.get("/attributions").await.assert_problem("method_not_allowed", "method");
    service.stop().await;
}

#[tokio::test]
async fn a_key_from_the_settings_retires_the_one_before_and_only_its_hash_is_stored() {
    let service = Service::start().await;
    let old = service.server.key.clone();
    let service = service.restart(|settings| settings.api_key = Some("a-chosen-key".into())).await;
    assert_eq!(service.get("/jobs").await.json["items"], json!([]));
    assert_eq!(Answer::of(service.anonymous(Method::GET, "/v1/jobs").bearer_auth(old)).await.status, 401);
    let rows: String = sqlx::query_scalar("SELECT json_agg(api_keys)::text FROM api_keys")
        .fetch_one(&service.server.store.pool)
        .await
        .unwrap();
    assert!(!rows.contains("a-chosen-key") && !service.folder.path().join("data/admin.key").exists());
    service.stop().await;
}

#[tokio::test]
async fn a_database_url_uses_that_server_and_every_row_there_has_a_project() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = forebear::store::embedded::Cluster::start(&folder.path().join("theirs"), None).await.unwrap();
    let url = format!(
        "postgres:///postgres?user=forebear&host={}",
        cluster.connect_options().get_socket().unwrap().display()
    );
    let service = Service::with(json!({"database_url": url})).await;
    assert!(!service.folder.path().join("data/postgres").exists());
    let sql = "SELECT table_name::text FROM information_schema.columns WHERE table_schema = 'public' GROUP BY 1 HAVING NOT bool_or(column_name = 'project_id')";
    let without: Vec<String> = sqlx::query_scalar(sql).fetch_all(&service.server.store.pool).await.unwrap();
    assert_eq!(without, ["_sqlx_migrations", "workers"]);
    let sql = "SELECT DISTINCT table_name::text FROM information_schema.columns WHERE table_schema = 'public' AND column_name = 'project_id' ORDER BY 1";
    let mut listed = forebear::store::TABLES;
    listed.sort();
    assert_eq!(sqlx::query_scalar::<_, String>(sql).fetch_all(&service.server.store.pool).await.unwrap(), listed);
    service.stop().await;
    cluster.stop().await;
}
