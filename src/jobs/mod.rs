//! Job kinds, and the worker that runs them.
//!
//! A kind is a request type that implements [`Request`], an entry in [`for_each_kind`], and a route.

pub mod attribution;
pub mod comparison;
pub mod discovery;
pub mod model;
pub mod projection;
mod runner;
pub mod spectral;
mod spectral_run;
pub mod sweep;
mod worker;

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;
pub use worker::Workers;

use crate::{
    domain::{Artifact, Code, Digest, Error, JobKind, Label, Lane, Progress, Result, ensure, fail},
    library::{Library, Reproduction, Session},
    store::{NewJob, Project},
};

/// The most texts that a request may hold, and the longest of them.
const MAX_TEXTS: usize = 2000;
const MAX_TEXT_BYTES: usize = 32_000;

pub trait Request: Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: JobKind;
    type Output: Serialize;

    fn label(&self) -> Option<&Label>;

    fn lane(&self) -> Lane {
        Lane::Research
    }

    /// Refuses at once what is sure to fail, and fixes what the request's names stand for.
    fn admit(&mut self, session: &Session) -> Result<()>;

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)>;
}

/// Something to be done with each request type.
pub trait KindVisitor {
    fn visit<R: Request>(&mut self);
}

pub fn for_each_kind(visitor: &mut impl KindVisitor) {
    visitor.visit::<model::ModelRequest>();
    visitor.visit::<attribution::AttributionRequest>();
    visitor.visit::<discovery::DiscoveryRequest>();
    visitor.visit::<sweep::SweepRequest>();
    visitor.visit::<projection::ProjectionRequest>();
    visitor.visit::<spectral::SpectralRequest>();
    visitor.visit::<comparison::ComparisonRequest>();
}

/// An analysis's findings, with what reproduces them.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Reported<T> {
    #[serde(flatten)]
    pub findings: T,
    pub reproduce: Reproduction,
    /// How many prompts were run through a model, as against found in the cache.
    pub computed_prompts: usize,
}

impl<T> Reported<T> {
    fn new(findings: T, session: &Session, settings: serde_json::Value) -> Self {
        Self { findings, reproduce: session.reproduction(settings), computed_prompts: session.computed_prompts() }
    }
}

/// Reads a request, naming the field at fault.
pub fn parse_request<R: DeserializeOwned>(body: &[u8]) -> Result<R> {
    let invalid =
        |cause: &dyn std::fmt::Display| Code::InvalidRequest.because(format!("the request is not valid: {cause}"));
    let (text, _, damaged) = encoding_rs::UTF_8.decode(body);
    ensure!(
        !damaged && text.trim_start().starts_with('{'),
        InvalidRequest,
        "the body is not a JSON object (nor, where a checkpoint may be sent, a multipart form, tar or zip)"
    );
    let mut reader = serde_json::Deserializer::from_str(&text);
    let request = serde_path_to_error::deserialize(&mut reader).map_err(|error| invalid(&error))?;
    reader.end().map_err(|error| invalid(&error))?;
    Ok(request)
}

fn check_texts(texts: &[String]) -> Result<()> {
    ensure!(!texts.is_empty(), InvalidRequest, "texts is empty");
    ensure!(texts.len() <= MAX_TEXTS, TooLarge, "there are {} texts, and the limit is {MAX_TEXTS}", texts.len());
    for (index, text) in texts.iter().enumerate() {
        ensure!(!text.trim().is_empty(), InvalidRequest, "texts[{index}] is empty");
        ensure!(text.len() <= MAX_TEXT_BYTES, TooLarge, "texts[{index}] is over the limit of {MAX_TEXT_BYTES} bytes");
    }
    Ok(())
}

/// Admits a request, and makes the row that its job starts as.
pub async fn admit<R: Request>(
    library: Arc<Library>,
    project: Project,
    mut request: R,
    idempotency_key: Option<String>,
    request_hash: Digest,
) -> Result<NewJob> {
    let check = move || {
        let session = Session::admission(library, project);
        request.admit(&session)?;
        let ((pins, inputs), label) = (session.into_claims(), request.label().cloned());
        Ok(NewJob {
            kind: R::KIND,
            lane: request.lane(),
            label,
            request: serde_json::to_string(&request)?,
            pins,
            inputs,
            idempotency_key,
            request_hash,
        })
    };
    tokio::task::spawn_blocking(check).await.map_err(Error::internal)?
}

/// A job's result as JSON, and its artifacts.
pub type Finished = (String, Vec<Artifact>);

/// Runs a request on threads of its own, so that the system shares the cores fairly between a
/// short job and a long one.
fn execute<R: Request>(request: R, session: &Session, progress: &Progress) -> Result<Finished> {
    let threads = rayon::ThreadPoolBuilder::new()
        .thread_name(|index| format!("{}-{index}", R::KIND))
        .build()
        .map_err(Error::internal)?;
    threads.install(|| {
        let (output, artifacts) = request.run(session, progress)?;
        Ok((serde_json::to_string(&output)?, artifacts))
    })
}

/// Admits and runs one job with no database. It blocks.
pub fn run_standalone(kind: JobKind, request: &[u8], library: Arc<Library>, progress: &Progress) -> Result<Finished> {
    struct Run<'a>(JobKind, &'a [u8], Session, &'a Progress, Option<Result<Finished>>);
    impl KindVisitor for Run<'_> {
        fn visit<R: Request>(&mut self) {
            let Self(kind, body, session, progress, outcome) = self;
            if *kind == R::KIND {
                let admitted =
                    parse_request::<R>(body).and_then(|mut request| request.admit(session).map(|()| request));
                *outcome = Some(admitted.and_then(|request| execute(request, session, progress)));
            }
        }
    }
    let mut run = Run(kind, request, Session::standalone(library), progress, None);
    for_each_kind(&mut run);
    run.4.unwrap_or_else(|| fail!(Internal, "no request type has the kind {kind}"))
}
