//! Results across models.

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::{
    Reported, Request, check_texts,
    spectral::{Analysis, SpectralRequest},
};
use crate::{
    analysis::{
        comparison::Comparison,
        invariant::{
            ZoneSettings,
            comparison::{Geometry, MAX_POINTS, View, compare, perplexity},
        },
        spectral::{
            cross_model::{PosTable, SpectralTable, TransportTable},
            pos_probing::FoldBy,
            word_states::Context,
        },
    },
    datasets::{Group, ProbeSet},
    domain::{Artifact, Error, JobKind, Label, ModelName, Progress, Result, ensure},
    library::Session,
};

const MAX_MODELS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ComparisonAnalysis {
    Geometry,
    /// The default spectral analyses.
    Spectral,
    PosProbing,
    Transport,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ComparisonRequest {
    /// Two or more.
    #[schema(min_items = 2, max_items = 32)]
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
    /// This and the fields below are a spectral report's.
    pub concept_set: Option<String>,
    pub corpus: Option<String>,
    pub script: Option<String>,
    #[serde(default)]
    pub centre: bool,
    #[serde(default)]
    pub context: Context,
    pub treebank: Option<String>,
    pub c: Option<f64>,
    pub folds: Option<usize>,
    #[serde(default)]
    pub fold_by: FoldBy,
    pub paired_contexts: Option<String>,
    pub contexts_per_word: Option<usize>,
    /// Of every random draw.
    #[serde(default)]
    pub seed: u64,
    pub label: Option<Label>,
}

struct GeometryPlan<'a> {
    group: &'a Group,
    texts: Vec<String>,
    settings: ZoneSettings,
    perplexity: f64,
}

impl ComparisonRequest {
    fn wants(&self, analysis: ComparisonAnalysis) -> bool {
        self.analyses.as_deref().unwrap_or(&[ComparisonAnalysis::Geometry]).contains(&analysis)
    }

    /// The report that each model needs, if any does.
    fn reports(&self) -> Vec<SpectralRequest> {
        let analyses = self.analyses.iter().flatten().flat_map(|analysis| match analysis {
            ComparisonAnalysis::Geometry => &[][..],
            ComparisonAnalysis::Spectral => &Analysis::DEFAULT,
            ComparisonAnalysis::PosProbing => &[Analysis::PosProbing],
            ComparisonAnalysis::Transport => &[Analysis::Transport],
        });
        let analyses = analyses.copied().collect_vec();
        let request = |model: &ModelName| SpectralRequest {
            analyses: Some(analyses.clone()),
            concept_set: self.concept_set.clone(),
            corpus: self.corpus.clone(),
            script: self.script.clone(),
            centre: self.centre,
            context: self.context,
            treebank: self.treebank.clone(),
            c: self.c,
            folds: self.folds,
            fold_by: self.fold_by,
            paired_contexts: self.paired_contexts.clone(),
            contexts_per_word: self.contexts_per_word,
            seed: self.seed,
            ..SpectralRequest::of(model.clone())
        };
        self.models.iter().filter(|_| !analyses.is_empty()).map(request).collect()
    }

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
            let opened = session.model(name)?;
            let depth = opened.checkpoint.spec.layers;
            let layers = self.layer.map_or(depth, |layer| layer.saturating_add(1));
            ensure!(layers <= depth, InvalidRequest, "{name} has only the layers 0 to {}", depth - 1);
            let prompts = group.discovery.prompts().chain(texts.iter().map(String::as_str));
            let states = session.states(&opened, prompts, layers, &progress)?;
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
        if self.wants(ComparisonAnalysis::Geometry) {
            self.plan(&session.dataset(self.probe_set.as_deref())?)?;
        }
        if let Some(mut report) = self.reports().pop() {
            report.admit(session)?;
        }
        self.models.iter().try_for_each(|name| session.admit(name))
    }

    fn models(&self) -> Vec<&ModelName> {
        self.models.iter().collect()
    }

    fn run(self, session: &Session, progress: &Progress) -> Result<(Self::Output, Vec<Artifact>)> {
        let (reports, draws) = (self.reports(), self.wants(ComparisonAnalysis::Geometry));
        let parts = reports.len() + usize::from(draws);
        let subjects: Vec<_> = reports
            .iter()
            .enumerate()
            .map(|(index, report)| Ok::<_, Error>(report.report(session, &progress.part(index, parts))?.0))
            .try_collect()?;
        let comparison = Comparison {
            geometry: draws.then(|| self.geometry(session, &progress.part(parts - 1, parts))).transpose()?,
            spectral: self.wants(ComparisonAnalysis::Spectral).then(|| SpectralTable::of(&subjects, self.seed)),
            pos_probing: self.wants(ComparisonAnalysis::PosProbing).then(|| PosTable::of(&subjects)),
            transport: self.wants(ComparisonAnalysis::Transport).then(|| TransportTable::of(&subjects, self.seed)),
        };
        let ZoneSettings { k, ridge, .. } = ZoneSettings::new(self.k, self.ridge, None, None)?;
        let settings = json!({"k": k, "ridge": ridge, "layer": self.layer, "seed": self.seed, "spectral": reports.first().map(SpectralRequest::settings)});
        Ok((Reported::new(comparison, session, settings), Vec::new()))
    }
}
