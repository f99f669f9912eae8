//! The life of a job.

use std::time::Duration;

use forebear::{
    domain::Lane,
    settings::Role,
    store::{Attempt, Ending, Offer},
};
use reqwest::Method;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::support::{Answer, Llama, Service, items, number};

fn audit(service: &Service) -> Value {
    json!({"suspect": service.add("child", &Llama::new(1).noisy(0.1)), "against": [service.add("parent", &Llama::new(1))], "depth": "quick"})
}

#[tokio::test]
async fn a_job_waits_in_the_queue_until_a_worker_comes() {
    let service = Service::with(json!({"role": "api"})).await;
    let (kept, dropped) = (
        service.submit("/attributions", audit(&service)).await,
        service.submit("/attributions", audit(&service)).await,
    );
    assert_eq!((kept.status, &kept.json["status"], &kept.json["done"]), (202, &json!("queued"), &json!(false)));
    assert_eq!(kept.headers["location"], format!("/v1/jobs/{}", kept.id()));
    service.get(&format!("/jobs/{}/result", kept.id())).await.assert_problem("no_result", "queued");
    service.delete(&format!("/jobs/{}", kept.id())).await.assert_problem("in_use", "cancel it first");
    assert_eq!(
        service.submit(&format!("/jobs/{}/cancel", dropped.id()), Value::Null).await.json["status"],
        "cancelled"
    );

    let service = service.restart(|settings| settings.role = Role::All).await;
    let job = service.finished(kept.id()).await;
    assert_eq!(
        (&job.result()["verdict"], &job.json["attempts"], &job.json["progress"]["fraction"]),
        (&json!("derived"), &json!(1), &json!(1.0))
    );
    assert_eq!(service.finished(dropped.id()).await.json["attempts"], 0);
    assert_eq!(service.delete(&format!("/jobs/{}", kept.id())).await.status, 204);
    service.get(&format!("/jobs/{}", kept.id())).await.assert_problem("not_found", kept.id());
    service.stop().await;
}

#[tokio::test]
async fn an_idempotency_key_makes_one_job_of_many_requests() {
    let service = Service::start().await;
    let mut request = audit(&service);
    let send =
        |request: &Value| Answer::of(service.post("/attributions").header("idempotency-key", "case-1").json(request));
    let answers = futures::future::join_all((0..6).map(|_| send(&request))).await;
    assert!(answers.iter().all(|answer| answer.status == 200 && answer.id() == answers[0].id()));
    request["depth"] = "full".into();
    send(&request).await.assert_problem("idempotency_mismatch", answers[0].id());
    assert_eq!(items(&service.get("/jobs").await.json["items"]).len(), 1);
    service.stop().await;
}

#[tokio::test]
async fn jobs_are_listed_by_filter_and_page_and_as_csv() {
    let service = Service::start().await;
    let mut request = audit(&service);
    for label in ["a", "=cmd()", "a", "a"] {
        request["label"] = label.into();
        service.run("/attributions", request.clone()).await.result();
    }
    let first = service.get("/jobs?label=a&status=succeeded&kind=attribution&limit=2").await.json;
    let second =
        service.get(&format!("/jobs?label=a&limit=2&cursor={}", first["next_cursor"].as_str().unwrap())).await.json;
    assert_eq!(
        (items(&first["items"]).len(), items(&second["items"]).len(), &second["next_cursor"]),
        (2, 1, &Value::Null)
    );
    assert!(first["items"][1]["created_at"].as_str() > second["items"][0]["created_at"].as_str());
    assert_eq!(service.get("/jobs?kind=sweep").await.json["items"], json!([]));
    service.get("/jobs?status=done").await.assert_problem("invalid_request", "status");
    let table =
        String::from_utf8(Answer::of(service.request(Method::GET, "/jobs").header("accept", "text/csv")).await.bytes)
            .unwrap();
    assert_eq!(table.lines().count(), 5);
    assert!(table.contains(",attribution,'=cmd(),succeeded,"), "{table}");
    service.stop().await;
}

#[tokio::test]
async fn long_sweeps_do_not_hold_up_an_audit_and_survive_a_restart_until_cancelled() {
    let service = Service::start().await;
    let mut request = service.long_sweep();
    service.run("/models", json!({"source": request["model"], "name": "held"})).await.result();
    request["model"] = "held".into();
    let sweeps = [service.submit("/sweeps", request.clone()).await, service.submit("/sweeps", request).await];
    for sweep in &sweeps {
        let job = service.reaches(sweep.id(), "patching").await;
        assert!(number(&job["progress"]["fraction"]) > 0.0 && number(&job["progress"]["fraction"]) < 0.5);
    }
    assert_eq!(service.run("/attributions", audit(&service)).await.result()["verdict"], "derived");
    service.delete("/models/held").await.assert_problem("in_use", "unfinished job");

    let service = service.restart(|_| {}).await;
    for sweep in &sweeps {
        assert_eq!(service.reaches(sweep.id(), "patching").await["attempts"], 2);
        service.submit(&format!("/jobs/{}/cancel", sweep.id()), Value::Null).await;
        assert_eq!(service.finished(sweep.id()).await.json["status"], "cancelled");
    }
    let crashes: i64 =
        sqlx::query_scalar("SELECT sum(crashes) FROM jobs").fetch_one(&service.server.store.pool).await.unwrap();
    assert_eq!(crashes, 0);
    service.stop().await;
}

#[tokio::test]
async fn a_superseded_worker_cannot_write_and_the_third_crash_fails_the_job() {
    let service = Service::with(json!({"role": "api"})).await;
    let job = service.submit("/attributions", audit(&service)).await;
    // Three workers take the job and are never heard from again.
    let (store, mut attempts) = (&service.server.store, Vec::new());
    for _ in 0..3 {
        let attempt = store
            .claim(&Offer {
                worker: Uuid::new_v4(),
                lanes: vec![(Lane::Quick, false)],
                holds: Vec::new(),
                private: false,
            })
            .await
            .unwrap()
            .unwrap()
            .attempt;
        assert!(attempt.report("working", 0.5).await.unwrap());
        assert_eq!(store.recover_jobs(Duration::from_secs(15)).await.unwrap(), 0);
        for late in &attempts {
            let late: &Attempt = late;
            let success = Ending::Succeeded { result: "{}".into(), artifacts: Vec::new(), memo: None };
            assert!(!late.report("late", 0.5).await.unwrap() && !late.finish(&success).await.unwrap());
        }
        assert_eq!(store.recover_jobs(Duration::ZERO).await.unwrap(), 1);
        attempts.push(attempt);
    }
    service.finished(job.id()).await.assert_problem("worker_crashed", "3 workers died");
    service.get(&format!("/jobs/{}/result", job.id())).await.assert_problem("worker_crashed", "3 workers died");
    service.stop().await;
}

#[tokio::test]
async fn a_repeated_request_shares_the_earlier_result_unless_an_input_changed_or_the_caller_objects() {
    let service = Service::start().await;
    let mut request = json!({"model": service.add("model", &Llama::new(1)), "layers": [1], "groups": ["cats"]});
    let first = service.run("/sweeps", request.clone()).await;
    request["label"] = "again".into();
    let second = service.run("/sweeps", request.clone()).await;
    assert_eq!((&first.json["repeats"], &second.json["repeats"]), (&Value::Null, &json!(first.id())));
    let mut expected = first.result();
    assert!(number(&std::mem::replace(&mut expected["computed_prompts"], 0.into())) > 0.0);
    assert_eq!(second.result(), expected);
    let grid = service.get(&format!("/jobs/{}/artifacts/grid.csv", first.id())).await.bytes;
    let third = service.run("/sweeps", request.clone()).await;
    service.delete(&format!("/jobs/{}", first.id())).await;
    assert_eq!(
        [service.finished(second.id()).await.json, service.finished(third.id()).await.json],
        [second.json.clone(), third.json]
    );
    assert_eq!(service.get(&format!("/jobs/{}/artifacts/grid.csv", second.id())).await.bytes, grid);

    let forced = Answer::of(service.post("/sweeps").header("cache-control", "no-cache").json(&request)).await;
    assert_eq!((&forced.json["repeats"], &forced.result()["cells"]), (&Value::Null, &expected["cells"]));
    service.add("model", &Llama::new(2));
    let changed = service.run("/sweeps", request).await;
    assert!(changed.json["repeats"].is_null() && changed.result()["cells"] != expected["cells"]);

    // A card is no part of a model's digest, but an attribution reads it.
    let request = audit(&service);
    service.run("/attributions", request.clone()).await.result();
    assert!(service.run("/attributions", request.clone()).await.json["repeats"].is_string());
    std::fs::write(service.path("child/README.md"), "---\nlicense: mit\n---\n").unwrap();
    assert_eq!(service.run("/attributions", request).await.result()["suspect"]["card"]["license"], "mit");
    service.stop().await;
}
