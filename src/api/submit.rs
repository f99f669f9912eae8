//! Turns a POST into a job, the same way for every kind.

use axum::{
    Extension,
    extract::{FromRequest, Request as HttpRequest},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use itertools::Itertools;
use utoipa::IntoResponses;
use uuid::Uuid;

use super::{
    App, Job,
    extract::{Prefer, Repetition, parse_options},
    files::Files,
    receive::{self, Received},
};
use crate::{
    domain::{Digest, Error, Manifest, ModelName, Result, ensure},
    jobs::{Request, admit, parse_request},
    store::{Act, Project, Sent},
};

#[derive(IntoResponses)]
pub enum Submitted {
    /// The job ended within the time that `Prefer: wait` gave.
    #[response(status = 200)]
    Done(Job),
    /// The job was accepted. `Location` is its address.
    #[response(status = 202)]
    Accepted(Job),
}

impl IntoResponse for Submitted {
    fn into_response(self) -> Response {
        let (status, job) = match self {
            Self::Done(job) => (StatusCode::OK, job),
            Self::Accepted(job) => (StatusCode::ACCEPTED, job),
        };
        (status, [(header::LOCATION, format!("/v1/jobs/{}", job.id))], axum::Json(job)).into_response()
    }
}

/// A POST whose body has not been read.
pub struct Submission {
    sender: Sender,
    request: HttpRequest,
}

#[derive(Clone)]
struct Sender {
    app: App,
    project: Project,
    options: String,
    repetition: Repetition,
    act: Option<Act>,
    wait: std::time::Duration,
}

impl FromRequest<App> for Submission {
    type Rejection = Error;

    async fn from_request(mut request: HttpRequest, app: &App) -> Result<Self> {
        let Extension(project) = axum::RequestExt::extract_parts(&mut request).await.map_err(Error::internal)?;
        let (repetition, wait) = (Repetition::read(request.headers())?, Prefer::read(request.headers()).wait);
        let act = request.extensions().get().cloned().flatten();
        let options = request.uri().query().unwrap_or("").to_owned();
        Ok(Self { sender: Sender { app: app.clone(), project, options, repetition, act, wait }, request })
    }
}

impl Submission {
    pub async fn json<R: Request>(self) -> Result<Submitted> {
        let body = receive::json(&self.sender.app, self.request).await?;
        self.sender.answer(self.sender.submit_json::<R>(&body).await?).await
    }

    /// A checkpoint in the body fills the request's field `model_field`, and the other fields come
    /// from the query string and the form.
    pub async fn json_or_checkpoint<R: Request>(self, model_field: &'static str) -> Result<Submitted> {
        let (slot, sender) = (receive::slot_unless_small(&self.sender.app, &self.request)?, self.sender);
        let job = match receive::json_or_files(&sender.app, self.request).await? {
            Received::Plain(body) => sender.submit_json::<R>(&body).await?,
            // On its own task, so that a client which leaves cannot strand a stored upload.
            Received::Files(checkpoint) => tokio::spawn(sender.clone().submit_upload::<R>(checkpoint, model_field))
                .await
                .map_err(Error::internal)??,
        };
        drop(slot);
        sender.answer(job).await
    }
}

impl Sender {
    async fn submit_json<R: Request>(&self, body: &[u8]) -> Result<Uuid> {
        ensure!(
            self.options.is_empty(),
            InvalidRequest,
            "with a JSON body, options go in the body and not in the query string"
        );
        let request = parse_request::<R>(body)?;
        let sent = serde_json::to_string(&request)?;
        Ok(self.submit(request, &sent).await?.0)
    }

    async fn submit_upload<R: Request>(self, checkpoint: Files, model_field: &str) -> Result<Uuid> {
        let id = Uuid::now_v7();
        let name = ModelName::Upload(id).to_string();
        let request_with = |fields: Vec<(String, String)>| {
            parse_options::<R>(&self.options, [fields, vec![(model_field.into(), name.clone())]].concat())
        };
        // A mistyped option is refused before gigabytes are sent.
        request_with(Vec::new())?;
        if self.repetition.key.is_none() {
            self.app.limits.check_queue(&self.project).await?;
        }
        let (upload, fields) = checkpoint.store(&self.app, self.project.clone(), id).await?;
        let content = Manifest::new(upload.files.0.kept.into_iter().map(|file| file.entry).collect_vec()).digest();
        let outcome = async {
            let request = request_with(fields)?;
            let sent = serde_json::to_string(&request)?.replace(&name, &content.to_string());
            self.submit(request, &sent).await
        };
        let outcome = outcome.await;
        if !matches!(outcome, Ok((_, true))) {
            self.project.delete_upload(id).await?;
        }
        Ok(outcome?.0)
    }

    /// Gives the job's id, and whether it is new. `sent` is what makes two requests the same.
    async fn submit<R: Request>(&self, request: R, sent: &str) -> Result<(Uuid, bool)> {
        let hash = Digest::of(format!("{} {sent}", R::KIND));
        if let Some(earlier) = self.project.repeated_job(self.repetition.key.as_deref(), hash).await? {
            return Ok((earlier, false));
        }
        self.app.limits.check_queue(&self.project).await?;
        let sent = Sent {
            fresh: self.repetition.fresh,
            owner: self.app.own_worker,
            idempotency_key: self.repetition.key.clone(),
            request_hash: hash,
        };
        self.project.submit(admit(self.app.library.clone(), self.project.clone(), request, sent).await?).await
    }

    async fn answer(&self, id: Uuid) -> Result<Submitted> {
        // Now, since the caller may not stay for the whole wait.
        if let Some(act) = self.act.as_ref().filter(|_| !self.wait.is_zero()) {
            act.end(StatusCode::ACCEPTED.as_u16(), Some(&format!("/v1/jobs/{id}"))).await;
        }
        let job = Job::try_from(self.app.notices.wait(&self.project, id, self.wait).await?)?;
        Ok(if job.done && !self.wait.is_zero() { Submitted::Done(job) } else { Submitted::Accepted(job) })
    }
}
