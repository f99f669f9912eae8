//! Which job a worker is given next. The tests stand in for the workers.

use std::time::Duration;

use forebear::{
    domain::Lane,
    store::{Claim, Ending, Offer, WorkerStatus, tag},
};
use reqwest::Method;
use serde_json::json;
use uuid::Uuid;

use crate::support::{Answer, Service};

async fn submit(service: &Service, key: &str, model: &str) -> Uuid {
    let request = service.anonymous(Method::POST, "/v1/discoveries").bearer_auth(key).json(&json!({"model": model}));
    Answer::of(request).await.id().parse().unwrap()
}

async fn claim(service: &Service, worker: Uuid, holds: &[String]) -> Option<Claim> {
    service
        .server
        .store
        .claim(&Offer { worker, lanes: vec![(Lane::Research, false)], holds: holds.into(), private: false })
        .await
        .unwrap()
}

#[tokio::test]
async fn projects_take_turns_however_many_jobs_one_has_queued() {
    let service = Service::with(json!({"role": "api"})).await;
    for (project, jobs) in [("flood", 6), ("calm", 2)] {
        let key = service.key(project, "write").await;
        for _ in 0..jobs {
            submit(&service, &key, "file:llama").await;
        }
    }
    let mut served = String::new();
    while let Some(Claim { attempt, .. }) = claim(&service, Uuid::nil(), &[]).await {
        served += &attempt.project.name[..1];
        attempt.finish(&Ending::Cancelled).await.unwrap();
    }
    assert_eq!(served, "fcfcffff");
    service.stop().await;
}

#[tokio::test]
async fn a_job_goes_to_a_worker_that_holds_its_model_unless_that_one_is_busy() {
    let service = Service::with(json!({"role": "api"})).await;
    let (store, [holder, other]) = (&service.server.store, [(); 2].map(|()| Uuid::new_v4()));
    let holds = [tag(store.default_project().await.unwrap().id, "file:gpt2")];
    let status =
        json!({"host": "", "device": "cpu", "precision": "f32", "process_bytes": 0, "budget_bytes": 0, "resident": []});
    store.heartbeat(holder, &serde_json::from_value::<WorkerStatus>(status).unwrap(), 1, &holds).await.unwrap();
    let mut jobs = Vec::new();
    for model in ["file:gpt2", "file:llama", "file:llama", "file:gpt2"] {
        jobs.push(submit(&service, &service.server.key, model).await);
    }
    // However slow this test is, the jobs are new and the holder is alive.
    service.sql("UPDATE jobs SET created_at = created_at + interval '1 hour'").await;
    service.sql("UPDATE workers SET seen_at = now() + interval '1 hour'").await;
    let mut taken = Vec::new();
    for (worker, holds) in [(other, &[][..]), (holder, &holds), (holder, &holds), (other, &[])] {
        let Claim { attempt, job } = claim(&service, worker, holds).await.unwrap();
        taken.push((jobs.iter().position(|id| *id == job.id).unwrap(), attempt));
    }
    assert_eq!(taken.iter().map(|(index, _)| *index).collect::<Vec<_>>(), [1, 0, 3, 2]);
    let late = submit(&service, &service.server.key, "file:gpt2").await;
    assert_eq!(claim(&service, other, &[]).await.unwrap().job.id, late);
    service.server.stop().await;
}

#[tokio::test]
async fn a_job_that_kills_its_workers_does_not_take_its_neighbour_down_with_it() {
    let service = Service::with(json!({"role": "api"})).await;
    let poison = submit(&service, &service.server.key, "file:llama").await;
    let innocent = submit(&service, &service.server.key, "file:gpt2").await;
    for _ in 0..3 {
        let worker = Uuid::new_v4();
        while claim(&service, worker, &[]).await.is_some() {}
        service.server.store.recover_jobs(Duration::ZERO).await.unwrap();
    }
    let service = service.restart(|settings| settings.role = forebear::settings::Role::All).await;
    service.finished(&poison.to_string()).await.assert_problem("worker_crashed", "3 workers");
    assert_eq!(service.finished(&innocent.to_string()).await.json["status"], "succeeded");
    service.stop().await;
}

#[tokio::test]
async fn a_project_whose_long_jobs_fill_the_lane_does_not_keep_another_waiting() {
    let service = Service::start().await;
    let (request, mut sweeps) = (service.long_sweep(), Vec::new());
    for _ in 0..3 {
        sweeps.push(service.submit("/sweeps", request.clone()).await);
    }
    service.reaches(sweeps[1].id(), "patching").await;
    let theirs = service.as_key(&service.key("calm", "write").await, Method::POST, "/discoveries");
    Answer::of(theirs.json(&json!({"model": "file:llama", "groups": ["cats"]}))).await.result();
    assert_eq!(service.get(&format!("/jobs/{}", sweeps[2].id())).await.json["status"], "queued");
    service.server.stop().await;
}

#[tokio::test]
async fn a_commands_own_worker_takes_nobody_elses_job() {
    let service = Service::with(json!({"role": "api"})).await;
    submit(&service, &service.server.key, "file:llama").await;
    let offer =
        |private| Offer { worker: Uuid::new_v4(), lanes: vec![(Lane::Research, false)], holds: Vec::new(), private };
    assert!(service.server.store.claim(&offer(true)).await.unwrap().is_none());
    assert!(service.server.store.claim(&offer(false)).await.unwrap().is_some());
    service.server.stop().await;
}
