//! Job kinds, and the worker that runs them.
//!
//! A kind is a request type that implements [`Request`], an entry in [`with_request_type`], a route and a page of `report`.

pub mod attribution;
pub mod comparison;
pub mod discovery;
mod execute;
mod janitor;
pub mod model;
pub mod projection;
mod runner;
pub mod spectral;
mod spectral_run;
pub mod sweep;
pub mod webhooks;
mod worker;

use std::sync::Arc;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

pub use self::{
    execute::{admit_standalone, execute},
    janitor::keep_house,
    worker::Workers,
};

use crate::{
    domain::{Artifact, Code, Error, JobKind, Label, Lane, ModelName, Progress, Result, ensure},
    library::{Library, Reproduction, Session},
    store::{NewJob, Project, Sent, tag},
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

    /// These are read before it runs, the main one first,
    fn models(&self) -> Vec<&ModelName>;

    /// and beside them the fingerprints of these.
    fn references(&self) -> Vec<&ModelName> {
        Vec::new()
    }

    /// Roughly how much of its time that reading takes.
    fn reading_share(&self) -> f64 {
        0.05
    }

    /// Whether its result depends only on those and on stored things, so that an earlier job's will do.
    fn is_repeatable(&self) -> bool {
        true
    }

    /// Whether nothing was left out of a result that might be had another time.
    fn is_whole(_: &Self::Output) -> bool {
        true
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)>;
}

/// Something to be done with a request type.
pub trait KindVisitor<T> {
    fn visit<R: Request>(self) -> T;
}

pub fn with_request_type<T>(kind: JobKind, visitor: impl KindVisitor<T>) -> T {
    match kind {
        JobKind::Model => visitor.visit::<model::ModelRequest>(),
        JobKind::Attribution => visitor.visit::<attribution::AttributionRequest>(),
        JobKind::Discovery => visitor.visit::<discovery::DiscoveryRequest>(),
        JobKind::Sweep => visitor.visit::<sweep::SweepRequest>(),
        JobKind::Projection => visitor.visit::<projection::ProjectionRequest>(),
        JobKind::Spectral => visitor.visit::<spectral::SpectralRequest>(),
        JobKind::Comparison => visitor.visit::<comparison::ComparisonRequest>(),
    }
}

/// An analysis's findings, with what reproduces them.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Reported<T> {
    #[serde(flatten)]
    pub findings: T,
    pub reproduce: Reproduction,
    /// How many prompts were run through a model, as against found in the cache. It stays the last field.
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
pub async fn admit<R: Request>(library: Arc<Library>, project: Project, mut request: R, sent: Sent) -> Result<NewJob> {
    let check = move || {
        let (owner, session) = (project.id, Session::admission(library, project));
        request.admit(&session)?;
        let wants = request.models().first().map(|name| session.target(name)).transpose()?.map(|name| tag(owner, name));
        let ((pins, inputs), label, lane) = (session.into_claims(), request.label().cloned(), request.lane());
        Ok(NewJob { kind: R::KIND, lane, label, request: serde_json::to_string(&request)?, pins, inputs, wants, sent })
    };
    tokio::task::spawn_blocking(check).await.map_err(Error::internal)?
}
