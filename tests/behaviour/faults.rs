//! A database that restarts, and processes that start together. `scripts/soak.py` does worse, with S3.

use forebear::store::{Blobs, Store, embedded::Cluster};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use crate::support::{Service, eventually};

#[tokio::test]
async fn a_running_job_and_its_waiting_caller_outlast_a_crash_of_postgres() {
    let service = Service::start().await;
    let mut request = service.long_sweep();
    (request["groups"], request["alphas"]) = (json!(["cats"]), json!([1, 2, 3]));
    let job = service.submit("/sweeps", request).await;
    service.reaches(job.id(), "patching").await;
    let pid = std::fs::read_to_string(service.folder.path().join("data/postgres/data/postmaster.pid")).unwrap();
    kill(Pid::from_raw(pid.lines().next().unwrap().parse().unwrap()), Signal::SIGQUIT).unwrap();
    let ended = eventually(async || {
        let answer = service.finished(job.id()).await;
        assert!(
            answer.status == 200 || (answer.status == 503 && answer.headers.contains_key("retry-after")),
            "{}",
            answer.json
        );
        (answer.json["done"] == true).then_some(answer)
    });
    assert_eq!(ended.await.result()["cells"].as_array().unwrap().len(), 48 * 6 * 3);
    service.stop().await;
}

#[tokio::test]
async fn processes_that_start_together_migrate_in_turn_and_one_with_another_storage_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Cluster::start(&folder.path().join("postgres"), None).await.unwrap();
    let start = async |_| {
        let store =
            Store::connect(cluster.connect_options(), Blobs::open(None, folder.path(), 0).unwrap()).await.unwrap();
        store.migrate().await.unwrap();
        let project = store.default_project().await.unwrap();
        project.check_storage().await.map(|()| project.id).unwrap()
    };
    let projects = futures::future::join_all((0..6).map(start)).await;
    assert!(projects.iter().all(|project| *project == projects[0]));
    let elsewhere = Blobs::open(None, &folder.path().join("elsewhere"), 0).unwrap();
    let astray = Store::connect(cluster.connect_options(), elsewhere).await.unwrap().default_project().await.unwrap();
    assert!(astray.check_storage().await.unwrap_err().detail.contains("same storage_url"));
    cluster.stop().await;
}
