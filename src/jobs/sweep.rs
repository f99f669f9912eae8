//! Whether a model's invariant directions cause its output.

use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Reported, Request};
use crate::{
    analysis::invariant::{
        Component, Donor, Grid, ZoneRule, ZoneSettings,
        sweep::{Sweep, Sweeper},
    },
    datasets::{Group, ProbeSet},
    domain::{Artifact, JobKind, Label, ModelName, Progress, Result},
    library::Session,
    report,
};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SweepRequest {
    pub model: ModelName,
    /// A stored set's id or name. By default the built-in one.
    pub probe_set: Option<String>,
    /// By default all. `between` donors come from the whole set either way.
    pub groups: Option<Vec<String>>,
    /// The subspace's dimension, capped at its rank. By default 32.
    pub k: Option<usize>,
    /// By default 0.0001.
    pub ridge: Option<f64>,
    /// By default 4.
    pub zone_size: Option<usize>,
    pub zone_rule: Option<ZoneRule>,
    /// By default every layer.
    pub layers: Option<Vec<usize>>,
    /// By default 1 alone.
    pub alphas: Option<Vec<f64>>,
    /// By default `k` alone.
    pub ks: Option<Vec<usize>>,
    /// By default both.
    pub components: Option<Vec<Component>>,
    /// By default all three, or without `between` if the set has one group.
    pub donors: Option<Vec<Donor>>,
    /// Also run the grid with PCA and random subspaces of equal rank.
    #[serde(default)]
    pub controls: bool,
    /// Of the random subspaces.
    #[serde(default)]
    pub seed: u64,
    pub label: Option<Label>,
}

impl SweepRequest {
    fn plan<'a>(&self, set: &'a ProbeSet) -> Result<(Vec<&'a Group>, ZoneSettings, Grid)> {
        let settings = ZoneSettings::new(self.k, self.ridge, self.zone_size, self.zone_rule)?;
        let groups = settings.groups(set, self.groups.as_deref())?;
        let donors =
            [Donor::Preserving, Donor::Changing].into_iter().chain((set.groups.len() > 1).then_some(Donor::Between));
        let grid = Grid {
            layers: self.layers.clone(),
            components: self.components.clone().unwrap_or_else(|| vec![Component::Invariant, Component::Nuisance]),
            donors: self.donors.clone().unwrap_or_else(|| donors.collect()),
            ks: self.ks.clone().unwrap_or_else(|| vec![settings.k]),
            alphas: self.alphas.clone().unwrap_or_else(|| vec![1.0]),
            controls: self.controls,
            seed: self.seed,
        };
        let grid = grid.checked(&groups, set)?;
        Ok((groups, settings, grid))
    }
}

impl Request for SweepRequest {
    const KIND: JobKind = JobKind::Sweep;
    type Output = Reported<Sweep>;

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

    fn reading_share(&self) -> f64 {
        0.02
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let set = session.dataset(self.probe_set.as_deref())?;
        let (groups, settings, grid) = self.plan(&set)?;
        let opened = session.model(&self.model)?;
        let layers = opened.checkpoint.spec.layers;
        grid.layers_of(layers)?;
        let donors = groups.iter().flat_map(|group| grid.donors.iter().flat_map(|donor| donor.prompts(group, &set)));
        let prompts =
            groups.iter().flat_map(|group| group.discovery.prompts().chain([group.anchor.as_str()])).chain(donors);
        // Capturing a group's prompts costs about as much as a seventh of its default grid.
        let capturing = 0.15 / (grid.alphas.len() * grid.ks.len() * grid.bases().len()) as f64;
        let states = session.states(&opened, prompts, layers, &progress.span(0.0, capturing))?;
        let model = session.engine(&opened)?;
        let sweep = Sweeper { model: &model, set: &set, states: &states, settings, grid: &grid }
            .run(&groups, &progress.span(capturing, 1.0))?;
        model.checkpoint().files().check_unchanged()?;
        let table = Artifact { name: "grid.csv".into(), bytes: report::sweep_csv(&sweep)? };
        Ok((Reported::new(sweep, session, json!({"zones": settings, "grid": grid})), vec![table]))
    }
}
