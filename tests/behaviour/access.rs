//! Keys, scopes, projects, limits and the audit log.

use std::collections::HashMap;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Answer, Llama, Service, fixture, items, tar};

const SCOPES: [&str; 4] = ["read", "write", "admin", "operator"];

/// Fills the default project with one of everything, and gives each collection's id.
async fn furnish(service: &Service) -> HashMap<&'static str, String> {
    let model = service.register("secret-model", &Llama::new(1)).await;
    let upload = Answer::of(service.post("/uploads").body(tar(&service.path("secret-model"), "top"))).await;
    let job = service
        .run("/discoveries", json!({"model": "secret-model", "groups": ["cats"], "label": "secret-label"}))
        .await;
    let key = service.run("/keys", json!({"name": "secret-key", "scopes": ["read"]})).await;
    let webhook =
        service.run("/webhooks", json!({"url": "http://127.0.0.1:1/secret-hook", "events": ["job.cancelled"]})).await;
    let begun = Answer::of(service.post("/tus").header("tus-resumable", "1.0.0").header("upload-length", 9)).await;
    Answer::of(service.request(Method::PUT, "/system/pins/secret-model")).await;
    let digest = model["digest"].as_str().unwrap().to_owned();
    let mut ids =
        HashMap::from([("models", "secret-model".into()), ("system", digest), ("projects", "default".into())]);
    ids.extend(
        [("uploads", upload), ("jobs", job), ("keys", key), ("webhooks", webhook)]
            .map(|(name, made)| (name, made.id().into())),
    );
    ids.insert("tus", begun.headers["location"].to_str().unwrap().rsplit('/').next().unwrap().into());
    for set in ["probe-sets", "concept-sets", "corpora", "treebanks", "saes"] {
        let body = match set {
            "probe-sets" => include_bytes!("../../assets/probes.json").into(),
            "concept-sets" => include_bytes!("../../assets/concepts.csv").into(),
            "corpora" => include_bytes!("../../assets/passages.txt").into(),
            "treebanks" => std::fs::read(fixture("spectral/treebank.conllu")).unwrap(),
            _ => tar(&fixture("spectral/saes/topk"), "top"),
        };
        ids.insert(set, Answer::of(service.post(&format!("/{set}?name=secret-set")).body(body)).await.id().into());
    }
    ids
}

#[tokio::test]
async fn every_route_refuses_no_key_too_small_a_scope_and_another_projects_key() {
    let service = Service::with(json!({"webhook_allow": ["127.0.0.1"]})).await;
    let (ids, stranger) = (furnish(&service).await, service.key("other", "admin").await);
    let mut own = Vec::new();
    for scope in &SCOPES[..3] {
        own.push(service.key("default", scope).await);
    }
    let document = Answer::of(service.anonymous(Method::GET, "/openapi.json")).await.json;
    let mut walked = 0;
    for (pattern, methods) in document["paths"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("/v1"))
    {
        for (method, operation) in methods.as_object().unwrap() {
            let (method, collection): (Method, _) =
                (method.to_uppercase().parse().unwrap(), pattern.split('/').nth(2).unwrap());
            let with_id = |id: &str| {
                let parts = pattern.split('/').map(|part| match part {
                    "{name}" => "subspaces.safetensors",
                    "{file}" => "selectivity.svg",
                    part if part.starts_with('{') => id,
                    part => part,
                });
                service.anonymous(method.clone(), &parts.collect::<Vec<_>>().join("/")).header("tus-resumable", "1.0.0")
            };
            let (id, what) =
                (if pattern.contains('{') { ids[collection].as_str() } else { "" }, format!("{method} {pattern}"));
            for request in [with_id(id), with_id(id).bearer_auth("fb_wrong")] {
                assert_eq!(Answer::of(request).await.status, 401, "{what}");
            }
            let needed = SCOPES.iter().position(|scope| operation["security"][0]["key"][0] == *scope).expect(&what);
            assert!(needed > 0 || method.is_safe(), "{what}");
            for key in &own[..needed] {
                assert_eq!(Answer::of(with_id(id).bearer_auth(key)).await.status, 403, "{what}");
            }

            let theirs = Answer::of(with_id(id).bearer_auth(&stranger)).await;
            let body = String::from_utf8_lossy(&theirs.bytes);
            if needed == 3 {
                assert_eq!(theirs.status, 403, "{what}");
            } else if pattern.contains('{') {
                // Just as if there were no such thing.
                let made_up = format!("{}000000", &id[..id.len() - 6]);
                let nothing = Answer::of(with_id(&made_up).bearer_auth(&stranger)).await;
                assert_eq!((theirs.status, body.replace(id, &made_up).as_bytes()), (404, &nothing.bytes[..]), "{what}");
                if method.is_safe() {
                    assert_eq!(Answer::of(with_id(id).bearer_auth(&own[2])).await.status, 200, "{what}");
                }
            } else if collection != "audit-log" {
                assert!(
                    !body.contains("secret-") && ids.values().all(|id| id == "default" || !body.contains(id)),
                    "{what}: {body}"
                );
            }
            walked += 1;
        }
    }
    assert!(walked > 70, "{walked}");

    let ask = async |route: &str, request: Value| {
        Answer::of(service.as_key(&stranger, Method::POST, route).json(&request)).await
    };
    for model in ["secret-model", &ids["system"], &format!("upload:{}", ids["uploads"])] {
        assert_eq!(ask("/discoveries", json!({"model": model})).await.json["code"], "model_not_found");
    }
    ask("/projections", json!({"discovery": ids["jobs"], "texts": ["Why?"]}))
        .await
        .assert_problem("not_found", "no job");
    ask("/discoveries", json!({"model": "file:llama", "probe_set": ids["probe-sets"]}))
        .await
        .assert_problem("not_found", "no probe set");
    ask("/attributions", json!({"suspect": "file:llama"})).await.assert_problem("empty_library", "nothing");
    // Neither the other project's result nor its cached states show that it ran the same model.
    let same = ask("/discoveries", json!({"model": "file:secret-model", "groups": ["cats"]})).await;
    assert_eq!((&same.json["repeats"], &same.result()["computed_prompts"]), (&Value::Null, &json!(41)));
    let walled = service.as_key(&service.key("walled", "write").await, Method::POST, "/discoveries");
    Answer::of(walled.json(&json!({"model": "file:secret-model"}))).await.assert_problem("path_not_allowed", "outside");
    service.stop().await;
}

#[tokio::test]
async fn a_key_can_expire_or_be_revoked_and_never_makes_a_stronger_one() {
    let service = Service::start().await;
    let soon = json!(chrono::Utc::now() + chrono::Days::new(1));
    let made = service.run("/keys", json!({"name": "lead", "scopes": ["admin"], "expires_at": soon})).await;
    let lead = made.json["key"].as_str().unwrap();
    let make = async |request: Value| Answer::of(service.as_key(lead, Method::POST, "/keys").json(&request)).await;
    make(json!({"name": "more", "scopes": ["operator"]})).await.assert_problem("forbidden", "lacks");
    let junior = make(json!({"name": "junior", "scopes": ["read"]})).await;
    assert_eq!(junior.json["expires_at"], made.json["expires_at"]);
    let admin = service.get("/key").await;
    Answer::of(service.as_key(lead, Method::DELETE, &format!("/keys/{}", admin.id())))
        .await
        .assert_problem("forbidden", "lacks");
    assert!(!String::from_utf8(service.get("/keys").await.bytes).unwrap().contains("fb_"));

    let status =
        async |key: &Value| Answer::of(service.as_key(key.as_str().unwrap(), Method::GET, "/jobs")).await.status;
    assert_eq!(status(&junior.json["key"]).await, 200);
    service.delete(&format!("/keys/{}", junior.id())).await;
    assert_eq!((status(&junior.json["key"]).await, status(&made.json["key"]).await), (401, 200));
    service.sql("UPDATE api_keys SET expires_at = now() WHERE name = 'lead'").await;
    assert_eq!(status(&made.json["key"]).await, 401);
    service.stop().await;
}

#[tokio::test]
async fn the_audit_log_says_who_did_what_and_who_was_refused() {
    let service = Service::start().await;
    let (writer, admin) = (service.key("team", "write").await, service.key("team", "admin").await);
    let job = Answer::of(service.as_key(&writer, Method::POST, "/models").json(&json!({"source": "file:llama"}))).await;
    for path in ["/jobs", "/keys"] {
        Answer::of(service.as_key(&writer, Method::GET, path)).await;
    }
    let log = Answer::of(service.as_key(&admin, Method::GET, "/audit-log")).await.json;
    let lines = items(&log["items"])
        .iter()
        .map(|entry| ["key_name", "method", "path", "status"].map(|field| entry[field].clone()));
    let key_made = json!(["admin", "POST", "/v1/keys", 201]);
    assert_eq!(
        json!(lines.collect::<Vec<_>>()),
        json!([["write-key", "GET", "/v1/keys", 403], ["write-key", "POST", "/v1/models", 202], key_made, key_made])
    );
    assert_eq!(log["items"][1]["location"], format!("/v1/jobs/{}", job.id()));
    service.stop().await;
}

#[tokio::test]
async fn a_project_over_a_limit_is_told_when_to_come_back_and_the_others_are_served() {
    let service = Service::with(json!({"role": "api", "max_queued_jobs": 2, "max_reads_per_second": 2})).await;
    let (flood, calm) = (service.key("flood", "write").await, service.key("calm", "write").await);
    let submit = async |key: &str| {
        Answer::of(
            service.anonymous(Method::POST, "/v1/discoveries").bearer_auth(key).json(&json!({"model": "file:llama"})),
        )
        .await
    };
    assert_eq!([submit(&flood).await.status, submit(&flood).await.status], [202; 2]);
    let refused = submit(&flood).await;
    refused.assert_problem("queue_full", "2 jobs");
    let read = |key| Answer::of(service.as_key(key, Method::GET, "/jobs"));
    let reads = futures::future::join_all((0..100).map(|_| read(&flood))).await;
    let slowed = reads.iter().find(|answer| answer.status != 200).unwrap();
    slowed.assert_problem("rate_limited", "2 reads");
    assert!(refused.headers.contains_key("retry-after") && slowed.headers.contains_key("retry-after"));
    assert_eq!((submit(&calm).await.status, read(&calm).await.status), (202, 200));
    service.stop().await;
}

#[tokio::test]
async fn deletion_and_retention_remove_the_bytes() {
    let service = Service::start().await;
    let (key, model) = (service.key("gone", "write").await, tar(&fixture("llama"), "top"));
    Answer::of(service.as_key(&key, Method::POST, "/models?reference=true").body(model.clone())).await.result();
    assert_eq!(service.blobs(), 5);
    assert_eq!((service.delete("/projects/gone").await.status, service.blobs()), (204, 0));
    assert_eq!(Answer::of(service.as_key(&key, Method::GET, "/jobs")).await.status, 401);
    service.delete("/projects/default").await.assert_problem("in_use", "admin key");

    Answer::of(service.post("/models?name=kept&reference=true&depth=quick").body(model.clone())).await.result();
    Answer::of(service.post("/attributions?depth=quick").body(model)).await.result();
    service.sql("UPDATE jobs SET finished_at = now() - interval '3 days'").await;
    service.sql("UPDATE uploads SET created_at = now() - interval '3 days'").await;
    let recent = service.run("/discoveries", json!({"model": "kept", "groups": ["cats"]})).await;
    let service = service.restart(|settings| settings.retention_days = Some(2.0)).await;
    crate::support::eventually(async || (service.blobs() == 5).then_some(())).await;
    let jobs = service.get("/jobs").await.json;
    assert_eq!((items(&jobs["items"]).len(), &jobs["items"][0]["id"]), (1, &json!(recent.id())));
    assert!(items(&service.get("/audit-log").await.json["items"]).iter().any(|entry| entry["key_name"] == "retention"));
    service.stop().await;
}

#[tokio::test]
async fn only_listed_origins_may_call_from_a_browser() {
    let allowed = async |service: &Service, origin: &str| {
        let preflight = service.anonymous(Method::OPTIONS, "/v1/jobs").header("access-control-request-method", "GET");
        Answer::of(preflight.header("origin", origin)).await.headers.contains_key("access-control-allow-origin")
    };
    let service = Service::start().await;
    assert!(!allowed(&service, "https://one.test").await);
    let service = service.restart(|settings| settings.cors_origins = vec!["https://one.test/".into()]).await;
    assert!(allowed(&service, "https://one.test").await && !allowed(&service, "https://two.test").await);
    service.stop().await;
}
