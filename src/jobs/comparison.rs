//! Results across models.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{Reported, Request, check_texts};
use crate::{
    analysis::invariant::{
        ZoneSettings,
        comparison::{Geometry, MAX_POINTS, View, compare, perplexity},
    },
    datasets::{Group, ProbeSet},
    domain::{Artifact, JobKind, Label, ModelName, Progress, Result, ensure},
    library::Session,
};

const MAX_MODELS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ComparisonAnalysis {
    Geometry,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ComparisonRequest {
    /// Two or more.
    pub models: Vec<ModelName>,
    /// By default `geometry`.
    pub analyses: Option<Vec<ComparisonAnalysis>>,
    /// A stored set's id or name. By default the built-in one.
    pub probe_set: Option<String>,
    /// The group whose subspace is used. By default the set's first.
    pub group: Option<String>,
    /// What is placed. By default the group's anchor and validation prompts.
    pub texts: Option<Vec<String>>,
    /// By default, in each model the layer whose first eigenvalue has the largest share.
    pub layer: Option<usize>,
    /// By default 32, capped at the smallest rank.
    pub k: Option<usize>,
    /// By default 0.0001.
    pub ridge: Option<f64>,
    /// Of t-SNE. By default 30, or less for few points.
    pub perplexity: Option<f64>,
    /// Of every random draw.
    #[serde(default)]
    pub seed: u64,
    pub label: Option<Label>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub geometry: Option<Geometry>,
}

struct GeometryPlan<'a> {
    group: &'a Group,
    texts: Vec<String>,
    settings: ZoneSettings,
    perplexity: f64,
}

impl ComparisonRequest {
    fn plan<'a>(&self, set: &'a ProbeSet) -> Result<GeometryPlan<'a>> {
        let group = set.group(self.group.as_deref().unwrap_or(&set.groups[0].name))?;
        let own = || [group.anchor.as_str()].into_iter().chain(group.validation.prompts()).map_into().collect();
        let texts: Vec<String> = self.texts.clone().unwrap_or_else(own);
        check_texts(&texts)?;
        ensure!(texts.len() >= 2, InvalidRequest, "a picture needs at least two texts");
        let points = texts.len() * self.models.len();
        ensure!(points <= MAX_POINTS, TooLarge, "models times texts is {points} points, and the limit is {MAX_POINTS}");
        Ok(GeometryPlan {
            group,
            texts,
            settings: ZoneSettings::new(self.k, self.ridge, None, None)?,
            perplexity: perplexity(self.perplexity, points)?,
        })
    }

    fn geometry(&self, session: &Session, progress: &Progress) -> Result<Geometry> {
        let set = session.dataset(self.probe_set.as_deref())?;
        let GeometryPlan { group, texts, settings, perplexity } = self.plan(&set)?;
        let views = self.models.iter().enumerate().map(|(index, name)| {
            let progress = progress.span(0.0, 0.8).part(index, self.models.len());
            let opened = session.open(name, &progress.span(0.0, 0.2))?;
            let depth = opened.checkpoint.spec.layers;
            let layers = self.layer.map_or(depth, |layer| layer.saturating_add(1));
            ensure!(layers <= depth, InvalidRequest, "{name} has only the layers 0 to {}", depth - 1);
            let prompts = group.discovery.prompts().chain(texts.iter().map(String::as_str));
            let states = session.states(&opened, prompts, layers, &progress.span(0.2, 1.0))?;
            View::of(name.clone(), group, &texts, &states, self.layer, settings, self.seed)
                .map_err(|error| error.about(name))
        });
        let views = views.try_collect()?;
        compare(group, texts, views, perplexity, &progress.span(0.8, 1.0).named("laying out the points"))
    }
}

impl Request for ComparisonRequest {
    const KIND: JobKind = JobKind::Comparison;
    type Output = Reported<Comparison>;

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn admit(&mut self, session: &Session) -> Result<()> {
        ensure!(
            (2..=MAX_MODELS).contains(&self.models.len()),
            InvalidRequest,
            "a comparison takes 2 to {MAX_MODELS} models"
        );
        ensure!(self.models.iter().all_unique(), InvalidRequest, "models names one model twice");
        ensure!(
            self.analyses.as_ref().is_none_or(|analyses| !analyses.is_empty()),
            InvalidRequest,
            "analyses is empty; leave it out for the default"
        );
        self.plan(&session.dataset(self.probe_set.as_deref())?)?;
        self.models.iter().try_for_each(|name| session.admit(name))
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let comparison = Comparison { geometry: Some(self.geometry(session, progress)?) };
        let ZoneSettings { k, ridge, .. } = ZoneSettings::new(self.k, self.ridge, None, None)?;
        Ok((
            Reported::new(comparison, session, json!({"k": k, "ridge": ridge, "layer": self.layer, "seed": self.seed})),
            Vec::new(),
        ))
    }
}
