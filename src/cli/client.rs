//! A client of the HTTP interface.

use std::{path::Path, time::Duration};

use reqwest::{
    Method, RequestBuilder, Response,
    multipart::{Form, Part},
};
use serde::{Serialize, de::DeserializeOwned};
use tokio_util::sync::CancellationToken;

use super::terminal::Meter;
use crate::{
    api::{Job, Problem, Upload},
    checkpoint::folder::Roots,
    domain::{Code, Error, Result, fail},
};

/// How long one poll waits on the server, and so how often the bar moves.
const POLL: Duration = Duration::from_millis(250);

pub struct Client {
    http: reqwest::Client,
    url: String,
    key: String,
}

impl Client {
    pub fn new(url: &str, key: String) -> Result<Self> {
        let url = if url.contains("://") { url.trim_end_matches('/').to_owned() } else { format!("http://{url}") };
        let mut http = reqwest::Client::builder().connect_timeout(Duration::from_secs(10));
        if ["http://127.", "http://[::1]", "http://localhost"].iter().any(|local| url.starts_with(local)) {
            // The key must not travel through a proxy to reach this machine, and no certificates need loading.
            http = http.no_proxy().tls_certs_only([]);
        }
        Ok(Self { http: http.build().map_err(Error::internal)?, url, key })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1{path}", self.url)).bearer_auth(&self.key)
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            Code::Unavailable.because(format!("the server at {} cannot be reached: {}", self.url, error.without_url()))
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        match response.json::<Problem>().await {
            Ok(problem) => Err(problem.code.because(problem.detail)),
            Err(_) => fail!(Unavailable, "the server at {} answered {status}; is it a Forebear server?", self.url),
        }
    }

    async fn fetch<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.send(request)
            .await?
            .json()
            .await
            .map_err(|error| Code::Unavailable.because(format!("the answer of {} cannot be read: {error}", self.url)))
    }

    /// Sends the files that make the model at a path.
    pub async fn upload(&self, path: &Path) -> Result<Upload> {
        let mut form = Form::new();
        let files = Roots::new(&["/".into()])?.open(path).map_err(|error| error.about(path.display()))?;
        for file in files.iter().chain(&files.card) {
            form = form.part("file", Part::file(file.path()).await?.file_name(file.name.clone()));
        }
        self.fetch(self.request(Method::POST, "/uploads").multipart(form)).await
    }

    pub async fn delete_upload(&self, upload: &Upload) -> Result<()> {
        self.send(self.request(Method::DELETE, &format!("/uploads/{}", upload.id))).await.map(drop)
    }

    /// Submits a job and follows it until it has succeeded. An interruption cancels it.
    pub async fn run(
        &self,
        route: &str,
        request: &impl Serialize,
        meter: &Meter,
        interrupted: &CancellationToken,
    ) -> Result<Job> {
        let mut job: Job = self.fetch(self.request(Method::POST, route).json(request)).await?;
        while !job.done {
            meter.show(&job.progress.phase, job.progress.fraction);
            let next = match interrupted.is_cancelled() {
                true => self.request(Method::POST, &format!("/jobs/{}/cancel", job.id)),
                false => self
                    .request(Method::GET, &format!("/jobs/{}", job.id))
                    .header("prefer", format!("wait={}", POLL.as_secs_f64())),
            };
            job = self.fetch(next).await?;
        }
        match (job.result.is_some(), job.error.take()) {
            (true, _) => Ok(job),
            (_, Some(problem)) => Err(problem.code.because(problem.detail)),
            (_, None) => fail!(Cancelled, "the job was cancelled"),
        }
    }
}
