//! The service, started as `forebear serve` starts it, on a Postgres cluster of its own.

use std::{path::PathBuf, time::Duration};

use forebear::{data_dir::DataDir, server::Server, settings::Settings};
use reqwest::{Method, RequestBuilder, header::HeaderMap};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Llama;

pub struct Service {
    pub server: Server,
    pub url: String,
    http: reqwest::Client,
    settings: Settings,
    pub folder: TempDir,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub bytes: Vec<u8>,
    /// Null unless the body is JSON.
    pub json: Value,
}

impl Answer {
    pub async fn of(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let bytes = response.bytes().await.unwrap().to_vec();
        Self { status, headers, json: serde_json::from_slice(&bytes).unwrap_or_default(), bytes }
    }

    /// The result of a job that must have succeeded.
    #[track_caller]
    pub fn result(&self) -> Value {
        assert_eq!(self.json["status"], "succeeded", "{}", self.json);
        self.json["result"].clone()
    }

    pub fn id(&self) -> &str {
        self.json["id"].as_str().unwrap_or_else(|| panic!("no id in {}", self.json))
    }

    /// Whether the request was refused or its job failed, the problem names the cause.
    #[track_caller]
    pub fn assert_problem(&self, code: &str, cause: &str) {
        let problem = if self.status >= 400 { &self.json } else { &self.json["error"] };
        assert_eq!(problem["code"], code, "{}", self.json);
        assert!(problem["detail"].as_str().unwrap().contains(cause), "{problem}");
        assert!(self.json["result"].is_null());
        if self.status >= 400 {
            assert_eq!(self.headers["content-type"], "application/problem+json");
            assert_eq!(problem["status"], self.status);
        }
    }
}

impl Service {
    pub async fn start() -> Self {
        Self::with(json!({})).await
    }

    pub async fn with(overrides: Value) -> Self {
        Self::within(tempfile::tempdir().unwrap(), overrides).await
    }

    /// Its data folder is `data`.
    pub async fn within(folder: TempDir, mut overrides: Value) -> Self {
        let root = folder.path().join("models");
        std::fs::create_dir(&root).unwrap();
        overrides["listen"] = "127.0.0.1:0".into();
        overrides["device"] = overrides["device"].as_str().unwrap_or("cpu").into();
        overrides["model_root"] = json!([root, super::fixture("")]);
        overrides["hub_cache"] = json!(folder.path().join("hub"));
        overrides["offline"] = overrides["hub_endpoint"].is_null().into();
        Self::launch(Settings::load(None, &overrides).unwrap(), folder).await
    }

    async fn launch(settings: Settings, folder: TempDir) -> Self {
        // A process that another test is just starting holds a copy of the last server's lock for a moment.
        let data = DataDir::create(&folder.path().join("data")).unwrap();
        let lease = std::iter::repeat_with(|| data.lease().unwrap()).flatten().next().unwrap();
        let server = Server::start(&settings, lease).await.unwrap();
        let (url, http) = (
            format!("http://{}", server.address.unwrap()),
            reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
        );
        Self { server, url, http, settings, folder }
    }

    pub async fn restart(self, change: impl FnOnce(&mut Settings)) -> Self {
        let Self { server, mut settings, folder, http, .. } = self;
        drop(http);
        server.stop().await;
        change(&mut settings);
        Self::launch(settings, folder).await
    }

    /// Fails if the test left a job unfinished.
    pub async fn stop(self) {
        let jobs = self.get("/jobs?limit=1000").await.json;
        assert!(super::items(&jobs["items"]).iter().all(|job| job["done"] == true), "{jobs}");
        drop(self.http);
        self.server.stop().await;
    }

    pub fn path(&self, model: &str) -> PathBuf {
        self.folder.path().join("models").join(model)
    }

    /// Writes a model under the root, and gives the name by which a request means it.
    pub fn add(&self, name: &str, model: &Llama) -> String {
        model.write(&self.path(name));
        format!("file:{name}")
    }

    pub fn blobs(&self) -> usize {
        super::files_under(&self.folder.path().join("data/blobs")).len()
    }

    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, &format!("/v1{path}")).bearer_auth(&self.server.key)
    }

    /// A request with another key than the admin's, which waits for its job.
    pub fn as_key(&self, key: &str, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, &format!("/v1{path}")).bearer_auth(key).header("prefer", "wait=120")
    }

    /// A new key of a project, which is made if it is not there.
    pub async fn key(&self, project: &str, scope: &str) -> String {
        self.run("/projects", json!({"name": project, "model_roots": project != "walled"})).await;
        let made = self
            .run(&format!("/projects/{project}/keys"), json!({"name": format!("{scope}-key"), "scopes": [scope]}))
            .await;
        made.json["key"].as_str().unwrap_or_else(|| panic!("{}", made.json)).into()
    }

    pub async fn sql(&self, statement: &'static str) {
        sqlx::query(statement).execute(&self.server.store.pool).await.unwrap();
    }

    pub async fn get(&self, path: &str) -> Answer {
        Answer::of(self.request(Method::GET, path)).await
    }

    pub async fn delete(&self, path: &str) -> Answer {
        Answer::of(self.request(Method::DELETE, path)).await
    }

    /// A POST that waits for its job.
    pub fn post(&self, path: &str) -> RequestBuilder {
        self.request(Method::POST, path).header("prefer", "wait=120")
    }

    pub async fn run(&self, path: &str, request: Value) -> Answer {
        Answer::of(self.post(path).json(&request)).await
    }

    pub async fn submit(&self, path: &str, request: Value) -> Answer {
        Answer::of(self.request(Method::POST, path).json(&request)).await
    }

    pub async fn finished(&self, id: &str) -> Answer {
        Answer::of(self.request(Method::GET, &format!("/jobs/{id}")).header("prefer", "wait=120")).await
    }

    /// Waits until a job is in a phase.
    pub async fn reaches(&self, id: &str, phase: &str) -> Value {
        loop {
            let job = Answer::of(
                self.request(Method::GET, &format!("/jobs/{id}"))
                    .header("prefer", "wait=0.05")
                    .timeout(Duration::from_secs(60)),
            )
            .await
            .json;
            assert_eq!(job["done"], false, "{}", job["error"]);
            if job["progress"]["phase"].as_str().unwrap().starts_with(phase) {
                return job;
            }
        }
    }

    pub async fn register(&self, name: &str, model: &Llama) -> Value {
        self.run("/models", json!({"source": self.add(name, model), "name": name, "reference": true, "depth": "quick"}))
            .await
            .result()
    }

    /// A sweep that runs for far longer than any test waits.
    pub fn long_sweep(&self) -> Value {
        json!({"model": self.add("large", &Llama::sized(77, 48, 1024)), "alphas": (1..=80).collect::<Vec<_>>()})
    }
}
