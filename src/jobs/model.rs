//! Registering a model, and with `reference` adding it to the library.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Request;
use crate::{
    datasets::{Dataset, ProbeSet},
    domain::{Artifact, Depth, JobKind, Label, Lane, ModelName, Name, Progress, Result},
    library::{Reference, RegisteredModel, Session},
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelRequest {
    pub source: ModelName,
    /// By default the source.
    pub name: Option<Name>,
    /// Whether attributions compare against it by default. False for a new model; unchanged for one already registered.
    pub reference: Option<bool>,
    /// `quick` runs no forward pass, and leaves a reference's zones to the first `full` attribution.
    #[serde(default)]
    pub depth: Depth,
    pub label: Option<Label>,
}

impl Request for ModelRequest {
    const KIND: JobKind = JobKind::Model;
    type Output = RegisteredModel;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn lane(&self) -> Lane {
        Lane::Audit
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        session.stored(async |_| Ok(()))?;
        session.admit(&self.source)
    }

    fn models(&self) -> Vec<&ModelName> {
        vec![&self.source]
    }

    fn reading_share(&self) -> f64 {
        if self.reference == Some(true) && self.depth == Depth::Full { 0.2 } else { 0.7 }
    }

    fn is_repeatable(&self) -> bool {
        false
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(RegisteredModel, Vec<Artifact>)> {
        let (reference, full) = (self.reference == Some(true), self.depth == Depth::Full);
        let (opened, reading) = (session.model(&self.source)?, if full { 0.1 } else { 1.0 });
        let (_, card) = session.declared(&opened)?;
        if reference {
            let fingerprint = session.fingerprint(&opened, &progress.span(0.0, reading))?;
            let reference = Reference {
                name: self.source.clone(),
                digest: opened.digest,
                fingerprint,
                source: None,
                card: card.clone(),
            };
            // A model that cannot be run goes without these, as it goes without a signature.
            if full && opened.checkpoint.spec.decoder.is_ok() && opened.checkpoint.tokenizer().is_ok() {
                session.reference_zones(&reference, &ProbeSet::builtin()?, &progress.span(reading, 0.9))?;
                session
                    .live_responses(&reference, &progress.span(0.9, 1.0))
                    .map(drop)
                    .or_else(|error| if error.stops_the_job() { Err(error) } else { Ok(()) })?;
            }
        }
        let card = serde_json::to_string(&card)?;
        progress.at(1.0)?;
        let name = self.name.map_or_else(|| self.source.clone(), ModelName::Registered);
        let row = session
            .stored(async |project| project.register(&name, &self.source, opened.digest, self.reference, card).await)?;
        Ok((row.try_into()?, Vec::new()))
    }
}
