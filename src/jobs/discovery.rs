//! Where a model keeps meaning.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Reported, Request};
use crate::{
    analysis::invariant::{
        ZoneRule, ZoneSettings,
        discovery::{Discovery, discover},
        projection,
    },
    datasets::{Group, ProbeSet},
    domain::{Artifact, JobKind, Label, ModelName, Progress, Result},
    library::Session,
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DiscoveryRequest {
    pub model: ModelName,
    /// A stored set's id or name. By default the built-in one.
    pub probe_set: Option<String>,
    /// By default all.
    pub groups: Option<Vec<String>>,
    /// The subspace's dimension, capped at its rank. By default 32.
    pub k: Option<usize>,
    /// By default 0.0001.
    pub ridge: Option<f64>,
    /// By default 4.
    pub zone_size: Option<usize>,
    pub zone_rule: Option<ZoneRule>,
    pub label: Option<Label>,
}

impl DiscoveryRequest {
    fn plan<'a>(&self, set: &'a ProbeSet) -> Result<(Vec<&'a Group>, ZoneSettings)> {
        let settings = ZoneSettings::new(self.k, self.ridge, self.zone_size, self.zone_rule)?;
        let groups = settings.groups(set, self.groups.as_deref())?;
        Ok((groups, settings))
    }
}

impl Request for DiscoveryRequest {
    const KIND: JobKind = JobKind::Discovery;
    type Output = Reported<Discovery>;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        self.plan(&session.dataset(self.probe_set.as_deref())?)?;
        session.admit(&self.model)
    }

    fn models(&self) -> Vec<&ModelName> {
        vec![&self.model]
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let set = session.dataset(self.probe_set.as_deref())?;
        let (groups, settings) = self.plan(&set)?;
        let opened = session.model(&self.model)?;
        let prompts = groups.iter().flat_map(|group| group.prompts());
        let states = session.states(&opened, prompts, opened.checkpoint.spec.layers, &progress.span(0.0, 0.9))?;
        let (discovery, zones) =
            discover(&groups, &states, settings, &progress.span(0.9, 1.0).named("finding subspaces"))?;
        let subspaces = Artifact {
            name: projection::SUBSPACES.into(),
            bytes: projection::write(opened.digest, &zones, &states, settings)?,
        };
        Ok((Reported::new(discovery, session, serde_json::to_value(settings)?), vec![subspaces]))
    }
}
