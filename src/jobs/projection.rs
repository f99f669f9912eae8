//! New text placed in the subspaces that a discovery stored.

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{Reported, Request, check_texts};
use crate::{
    analysis::invariant::projection::{Projection, SUBSPACES, StoredSubspaces},
    domain::{Artifact, JobKind, JobStatus, Label, Lane, ModelName, Progress, Result, ensure},
    library::Session,
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectionRequest {
    /// The id of a discovery job that succeeded.
    pub discovery: Uuid,
    #[schema(min_items = 1, max_items = 2000)]
    pub texts: Vec<String>,
    /// By default all of the discovery's.
    pub groups: Option<Vec<String>>,
    /// By default each group's zone.
    pub layers: Option<Vec<usize>>,
    pub label: Option<Label>,
}

impl ProjectionRequest {
    fn subspaces(&self, session: &Session) -> Result<StoredSubspaces> {
        let id = self.discovery;
        let file = session.stored(async |project| {
            let job = project.job_without_result(id).await?;
            ensure!(
                job.kind == JobKind::Discovery,
                InvalidRequest,
                "job {id} is of the kind {}, not a discovery",
                job.kind
            );
            ensure!(
                job.status == JobStatus::Succeeded,
                NoResult,
                "the discovery {id} is {}, so it has no subspaces",
                job.status
            );
            project.artifact(id, SUBSPACES).await
        })?;
        StoredSubspaces::read(file.into())
    }
}

impl Request for ProjectionRequest {
    const KIND: JobKind = JobKind::Projection;
    type Output = Reported<Projection>;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn lane(&self) -> Lane {
        Lane::Audit
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        check_texts(&self.texts)?;
        let subspaces = self.subspaces(session)?;
        subspaces.targets(self.groups.as_deref(), self.layers.as_deref(), self.texts.len())?;
        session.hold(self.discovery)?;
        session.admit(&ModelName::Content(subspaces.model())).map_err(|error| error.about("the discovery's model"))
    }

    /// Its model is fixed by the discovery, and is read only if there is work to do.
    fn models(&self) -> Vec<&ModelName> {
        Vec::new()
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let subspaces = self.subspaces(session)?;
        let targets = subspaces.targets(self.groups.as_deref(), self.layers.as_deref(), self.texts.len())?;
        let opened = session.open(&ModelName::Content(subspaces.model()), &progress.span(0.0, 0.1))?;
        let deepest = targets.iter().flat_map(|target| &target.layers).max().map_or(0, |layer| layer + 1);
        let states =
            session.states(&opened, self.texts.iter().map(String::as_str), deepest, &progress.span(0.1, 1.0))?;
        let projection = subspaces.project(&targets, &self.texts, &states)?;
        Ok((Reported::new(projection, session, json!({"discovery": self.discovery})), Vec::new()))
    }
}
